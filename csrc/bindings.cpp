// The Python module specrace._native. Its contract is in src/specrace/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cache/device_caches.h"
#include "decoder.h"
#include "head.h"
#include "layers/sampler.h"
#include "layers/unpacked_linear.h"
#include "runtime/cpu.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace specrace;

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int>;
using Pool = std::shared_ptr<ThreadPool>;
using InRow = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OutRow = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Stored = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using Part = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class Array>
auto span(const Array& array) {
  return std::span(array.data(), array.size());
}

void fill(Matrix& matrix, const std::string& isa, int first_output, Format format, const Stored& rows) {
  require(int(rows.itemsize()) == float_bytes(format), "rows are not of the stated format");
  require(std::max(rows.shape(0), rows.shape(1)) < 1 << 24, "too many rows or columns");
  const StoredRows stored{format, static_cast<const std::byte*>(rows.data()), int(rows.shape(0)), int(rows.shape(1))};
  const nb::gil_scoped_release release;
  matrix.fill(kernels_named(isa), first_output, stored);
}

void fill_quantized(Matrix& matrix, int first_output, const Part<uint8_t>& quants, const Part<uint16_t>& factors,
                    const Part<int8_t>& multipliers) {
  require(quants.ndim() == 2 && quants.shape(0) < 1 << 24, "quants must be rows of a matrix");
  const QuantizedRows rows{span(quants), span(factors), span(multipliers), int(quants.shape(0))};
  const nb::gil_scoped_release release;
  matrix.fill(first_output, rows);
}

using InputTuples = std::vector<std::tuple<KvCache*, Ints, Ints, Ints, int>>;

std::vector<ForwardInput> inputs_of(InputTuples& tuples) {
  std::vector<ForwardInput> inputs;
  for (auto& [cache, tokens, parents, logits_indices, num_committed] : tuples) {
    inputs.push_back({cache, std::move(tokens), std::move(parents), std::move(logits_indices), num_committed});
  }
  return inputs;
}

void forward(Decoder& decoder, InputTuples tuples, const OutRow& logits, const Ints& taps, const OutRow& hidden,
             const Part<int>& panels) {
  const nb::gil_scoped_release release;
  decoder.forward(inputs_of(tuples), span(logits), {taps, span(hidden)}, span(panels));
}

using Bf16Rows = nb::ndarray<const uint16_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Results = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void multiply_rows(const std::string& isa, int num_threads, Bf16Rows weights, Bf16Rows inputs, Results results) {
  const size_t num_outputs = weights.shape(0), size = weights.shape(1), num_rows = inputs.shape(0);
  require(inputs.shape(1) == size && results.shape(0) == num_rows && results.shape(1) == num_outputs,
          "the shapes differ");
  const nb::gil_scoped_release release;
  multiply_unpacked(kernels_named(isa), num_threads, span(weights), span(inputs), size, results.data());
}

void bind_matrices(nb::module_& m) {
  nb::enum_<Format> formats(m, "Format");
  for (const FormatInfo& row : kFormats) formats.value(row.name, row.format);
  m.def("block_bytes", block_bytes);
  m.def("layout_of", [](Format format) {
    const QuantLayout q = layout_of(format);
    return std::tuple(Ints{float_bytes(format), q.low_bits, q.high_bits, q.zero, q.num_terms, q.runs_per_block,
                           q.blocks_per_group, q.has_bf16_factors || format == Format::bf16, q.multipliers, q.divisor},
                      Ints(q.table.values, q.table.values + q.table.size));
  });
  nb::class_<Arena>(m, "Arena").def(nb::init<>());
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<Arena&, Format, int, int, Floats, bool>(), "arena"_a, "format"_a, "num_outputs"_a, "num_inputs"_a,
           "bias"_a, "is_compressed"_a = false)
      .def_prop_ro("num_bytes", &Matrix::num_bytes)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_prop_ro("bias", &Matrix::bias)
      .def_ro("format", &Matrix::format)
      .def_ro("num_outputs", &Matrix::num_outputs)
      .def_ro("num_inputs", &Matrix::num_inputs)
      .def("fill", fill)
      .def("fill_quantized", fill_quantized, "first_output"_a, "quants"_a.noconvert(), "factors"_a.noconvert(),
           "multipliers"_a.noconvert());
}

// A block's constructor takes what it always needs, and its options are attributes.
void bind_blocks(nb::module_& m) {
  using Optional = std::optional<Matrix>;
  nb::class_<RmsNorm>(m, "RmsNorm").def(nb::init<Floats, float>());
  nb::class_<Rope>(m, "Rope")
      .def(nb::init<Floats, float>())
      .def(
          "write_angles",
          [](const Rope& self, const Ints& positions, const OutRow& angles) {
            require(angles.size() == positions.size() * self.size(), "an array has the wrong shape");
            const FlushDenormals flush;
            for (size_t row = 0; row < positions.size(); ++row)
              self.write_angles(positions[row], angles.data() + row * self.size());
          },
          "positions"_a, "angles"_a.noconvert());
  nb::class_<ActivationFunction>(m, "ActivationFunction").def(nb::init<float, float, float, float>());
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<Matrix, Optional, Optional, Matrix, RmsNorm, RmsNorm, Rope, int, int, float>(), "query"_a,
           "key"_a.none(), "value"_a.none(), "output"_a, "query_norm"_a, "key_norm"_a, "rope"_a, "head_dim"_a,
           "window"_a, "scale"_a)
      .def_rw("frees_old_pages", &Attention::frees_old_pages)
      .def_rw("value_norm", &Attention::value_norm)
      .def_rw("kv_source", &Attention::kv_source)
      .def_rw("is_gated", &Attention::is_gated)
      .def_rw("sinks", &Attention::sinks)
      .def_rw("scale_growth", &Attention::scale_growth)
      .def_rw("scale_period", &Attention::scale_period)
      .def_rw("sees_whole_block", &Attention::sees_whole_block)
      .def_rw("has_block_window", &Attention::has_block_window);
  nb::class_<GatedDelta>(m, "GatedDelta")
      .def(nb::init<Matrix, Matrix, Matrix, Matrix, Matrix, std::vector<Floats>, Floats, Floats, RmsNorm, int, bool>());
  nb::class_<ShortConvolution>(m, "ShortConvolution").def(nb::init<Matrix, Matrix, Convolution>());
  nb::class_<Mlp>(m, "Mlp").def(nb::init<Matrix, Matrix, Matrix>()).def_rw("activation", &Mlp::activation);
  nb::class_<Moe>(m, "Moe")
      .def(nb::init<Matrix, std::vector<Mlp>, int, bool>())
      .def_rw("shared_expert", &Moe::shared_expert)
      .def_rw("shared_gate", &Moe::shared_gate)
      .def_rw("router_norm", &Moe::router_norm)
      .def_rw("has_sigmoid_scores", &Moe::has_sigmoid_scores)
      .def_rw("selection_biases", &Moe::selection_biases)
      .def_rw("expert_scales", &Moe::expert_scales);
  nb::class_<MlpBesideMoe>(m, "MlpBesideMoe").def(nb::init<Mlp, RmsNorm, RmsNorm, Moe, RmsNorm>());
  nb::class_<PerLayerEmbedding>(m, "PerLayerEmbedding").def(nb::init<Matrix, Matrix, RmsNorm>());
  nb::class_<PerLayerInput>(m, "PerLayerInput").def(nb::init<Matrix, Matrix, ActivationFunction, RmsNorm>());
  nb::class_<FeedForward>(m, "FeedForward").def(nb::init<RmsNorm, FeedForward::Block, RmsNorm, float>());
  nb::class_<Layer>(m, "Layer")
      .def(nb::init<RmsNorm, Layer::Mixer, FeedForward>())
      .def_rw("mixer_output_norm", &Layer::mixer_output_norm)
      .def_rw("residual_scale", &Layer::residual_scale)
      .def_rw("per_layer_input", &Layer::per_layer_input)
      .def_rw("output_scale", &Layer::output_scale);
  nb::class_<Model>(m, "Model")
      .def(nb::init<Matrix, std::vector<Layer>, RmsNorm, Matrix>())
      .def_ro("embedding", &Model::embedding)
      .def_ro("lm_head", &Model::lm_head)
      .def_rw("embedding_scale", &Model::embedding_scale)
      .def_rw("logit_scale", &Model::logit_scale)
      .def_rw("logit_cap", &Model::logit_cap)
      .def_rw("per_layer_embedding", &Model::per_layer_embedding);
}

template <class Owner>
KvCache blank_cache(const Owner& owner, int num_slots) {
  return KvCache(owner.new_cache().layout, num_slots);
}

void bind_decoder(nb::module_& m) {
  nb::class_<TracedJob>(m, "TracedJob")
      .def_ro("name", &TracedJob::name)
      .def_ro("num_threads", &TracedJob::num_threads)
      .def_ro("serial_seconds", &TracedJob::serial_seconds)
      .def_ro("item_seconds", &TracedJob::item_seconds);
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::init<int>())
      .def_prop_ro("size", &ThreadPool::size)
      .def("start_trace", &ThreadPool::start_trace)
      .def("stop_trace", &ThreadPool::stop_trace);
  nb::class_<CacheLayout>(m, "CacheLayout")
      .def_prop_ro("full_bytes", [](const CacheLayout& self) { return self.full.page_bytes / kBlock; })
      .def_prop_ro("sliding_bytes", [](const CacheLayout& self) { return self.sliding.page_bytes / kBlock; })
      .def_ro("window", &CacheLayout::window)
      .def_prop_ro("state_bytes", [](const CacheLayout& self) { return sizeof(float) * self.recurrent.state_floats; })
      .def_prop_ro("record_bytes",
                   [](const CacheLayout& self) { return sizeof(float) * self.recurrent.record_floats; });
  nb::class_<Buffer>(m, "Buffer").def_ro("num_bytes", &Buffer::num_bytes).def_prop_ro("array", [](const Buffer& self) {
    return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(self.memory.get(), {self.num_bytes});
  });
  nb::class_<KvCache>(m, "Cache")
      .def("buffers", &KvCache::buffers)
      .def("__len__", &KvCache::size)
      .def_prop_ro("min_slots", &KvCache::min_slots)
      .def_prop_ro("num_bytes", &KvCache::num_bytes)
      .def("fork", [](const KvCache& cache) { return KvCache(cache); })
      .def("keep", &KvCache::keep)
      .def("trim", &KvCache::trim);
  nb::class_<LayerStack>(m, "LayerStack")
      .def_prop_ro("cache_layout", &LayerStack::cache_layout)
      .def("new_cache", &LayerStack::new_cache)
      .def("blank_cache", blank_cache<LayerStack>);
  nb::class_<Decoder, LayerStack>(m, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, const Model& model, const std::string& isa, Pool pool, int num_layers) {
            new (self) Decoder(model, kernels_named(isa), pool, num_layers);
          },
          "model"_a, "isa"_a, "pool"_a, "num_layers"_a = 0)
      .def_prop_ro("logits_stride", &Decoder::logits_stride)
      .def("forward", forward, "inputs"_a, "logits"_a.noconvert(), "taps"_a = Ints(),
           "hidden"_a.noconvert() = nb::none(), "panels"_a.noconvert() = nb::none());
}

Array array_of(const Results& array) {
  if (!array.is_valid()) return {};
  require(std::max(array.shape(0), array.shape(1)) <= 1 << 24, "too many rows or columns");
  return {array.data(), int(array.shape(0)), int(array.shape(1))};
}

void bind_head(nb::module_& m) {
  using Rows = const Results&;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<HeadLayers, LayerStack>(m, "HeadLayers")
      .def(
          "__init__",
          [](HeadLayers* self, std::vector<Layer> layers, int size, const std::string& isa, Pool pool,
             Decoder* target) { new (self) HeadLayers(std::move(layers), size, kernels_named(isa), pool, target); },
          "layers"_a, "hidden_size"_a, "isa"_a, "pool"_a, "target"_a.none())
      .def(
          "run",
          [](HeadLayers& self, InputTuples inputs, Rows hidden, Rows attention_inputs, Rows out) {
            self.run(inputs_of(inputs), array_of(hidden), array_of(attention_inputs), array_of(out));
          },
          "inputs"_a, "hidden"_a, "attention_inputs"_a.none(), "out"_a.noconvert(), Unlocked())
      .def(
          "run_sublayer",
          [](HeadLayers& self, InputTuples inputs, int index, bool is_attention, Rows rows, Rows out) {
            self.run_sublayer(inputs_of(inputs), index, is_attention, array_of(rows), array_of(out));
          },
          "inputs"_a, "index"_a, "is_attention"_a, "rows"_a, "out"_a.noconvert(), Unlocked())
      .def(
          "store",
          [](HeadLayers& self, InputTuples inputs, Rows rows) { self.store(inputs_of(inputs), array_of(rows)); },
          Unlocked());
  nb::class_<RowOperations>(m, "RowOperations")
      .def("__init__", [](RowOperations* self, const std::string& isa, Pool pool,
                          int hidden_size) { new (self) RowOperations(kernels_named(isa), pool, hidden_size); })
      .def(
          "multiply",
          [](RowOperations& self, const Matrix& matrix, Rows in, const Part<int>& panels, float scale, float cap,
             Rows out) { self.multiply(matrix, array_of(in), span(panels), scale, cap, array_of(out)); },
          Unlocked())
      .def(
          "look_up",
          [](RowOperations& self, const Matrix& matrix, const Ints& outputs, float scale, Rows out) {
            self.look_up(matrix, outputs, scale, array_of(out));
          },
          Unlocked())
      .def(
          "add_feed_forward",
          [](RowOperations& self, const FeedForward& half, Rows rows) { self.add_feed_forward(half, array_of(rows)); },
          Unlocked())
      .def("normalize", [](const RowOperations& self, const RmsNorm& norm, Rows in,
                           Rows out) { self.normalize(norm, array_of(in), array_of(out)); })
      .def("apply_silu", [](const RowOperations& self, Rows rows) { self.apply_silu(array_of(rows)); });
}

// An array is far quicker to make than a list, and can be copied to a device as it is.
auto copy_as_array(const Ints& values) {
  return nb::ndarray<nb::numpy, const int, nb::ndim<1>>(values.data(), {values.size()}).cast(nb::rv_policy::copy);
}

void bind_device_caches(nb::module_& m) {
  using Pass = DeviceCaches::Pass;
  using Pages = DeviceCaches::Pool;
  nb::class_<DevicePool>(m, "DevicePool")
      .def(nb::init<int, std::function<int()>>())
      .def_ro("moves", &DevicePool::moves)
      .def("forget_moves", [](DevicePool& self, size_t count) {
        self.moves.erase(self.moves.begin(), self.moves.begin() + std::min(count, self.moves.size()));
      });
  nb::class_<Pass>(m, "DevicePass")
      .def_prop_ro("table", [](const Pass& self) { return copy_as_array(self.table); })
      .def_ro("positions", &Pass::positions)
      .def_ro("num_steps", &Pass::num_steps)
      .def_ro("num_scratch_states", &Pass::num_scratch_states)
      .def_ro("most_old_slots", &Pass::most_old_slots);
  nb::class_<DeviceCaches>(m, "DeviceCaches")
      .def(nb::init<Pages, Pages, int, Pages, Pages, int>(), "full"_a.none(), "sliding"_a.none(), "window"_a,
           "states"_a.none(), "records"_a.none(), "lookback"_a)
      .def("new_cache", &DeviceCaches::new_cache)
      .def("blank_cache", blank_cache<DeviceCaches>)
      .def("run", [](const DeviceCaches& self, InputTuples inputs, bool only_reads, const nb::callable& launch) {
        self.run(inputs_of(inputs), only_reads, [&](Pass pass) { launch(std::move(pass)); });
      });
}

void bind_sampler(nb::module_& m) {
  nb::exception<NonFiniteLogits>(m, "NonFiniteLogits");
  nb::class_<Sampler>(m, "Sampler")
      .def("__init__", [](Sampler* self, const std::string& isa) { new (self) Sampler(kernels_named(isa)); })
      .def(
          "gumbel",
          [](const Sampler& self, uint64_t key, uint32_t position, const OutRow& noise) {
            self.gumbel(key, position, span(noise));
          },
          "key"_a, "position"_a, "noise"_a.noconvert())
      .def("gumbel_of", &Sampler::gumbel_of)
      .def(
          "truncate",
          [](const Sampler& self, const OutRow& logits, float scale, int top_k, double top_p, float min_p) {
            self.truncate(span(logits), scale, top_k, top_p, min_p);
          },
          "logits"_a.noconvert(), "scale"_a, "top_k"_a, "top_p"_a, "min_p"_a)
      .def(
          "race",
          [](const Sampler& self, const InRow& logits, const InRow& noise, float scale, int count,
             float inverse_temperature, float min_p) {
            Candidates candidates = self.race(span(logits), span(noise), scale, count, inverse_temperature, min_p);
            return std::pair(std::move(candidates.tokens), std::move(candidates.chances));
          },
          "logits"_a, "noise"_a, "scale"_a, "count"_a, "inverse_temperature"_a, "min_p"_a = 0.f)
      .def(
          "softmax",
          [](const Sampler& self, const InRow& logits, float scale, const OutRow& result) {
            self.softmax(span(logits), scale, span(result));
          },
          "logits"_a, "scale"_a, "result"_a.noconvert())
      .def("log_sum_exp", [](const Sampler& self, const InRow& logits) { return self.log_sum_exp(span(logits)); });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // An engine that lives until the interpreter exits is not a leak.
  m.attr("ARITHMETIC_VERSION") = kArithmeticVersion;
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("multiply_unpacked", multiply_rows, "isa"_a, "num_threads"_a, "weights"_a.noconvert(), "inputs"_a.noconvert(),
        "results"_a.noconvert());
  bind_matrices(m);
  bind_blocks(m);
  bind_decoder(m);
  bind_head(m);
  bind_device_caches(m);
  bind_sampler(m);
}
