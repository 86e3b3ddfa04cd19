#include "decoder.h"

#include <algorithm>
#include <cmath>

namespace specrace {

void Decoder::run(float* logits, const Taps& taps, std::span<const int> panels) {
  const int num_layers = int(layers_.size());
  const Rows hidden = embed(), needed = hidden.subset(batch_.logits_rows);
  const auto& per_layer = model_.per_layer_embedding;
  const Rows per_layer_vectors = per_layer ? per_layer->run(hidden, batch_, per_layer_vectors_, work_) : Rows{};
  // Once every token has reached the cache and the taps, only the rows whose logits were asked for matter.
  int last_for_all = last_caching_layer_;
  for (const int tap : taps.indices) last_for_all = std::max(last_for_all, tap);
  for (int index = 0; index < num_layers; ++index) {
    write_tap(taps, index, hidden);
    const Rows in = index <= last_for_all ? hidden : needed, out = index < last_for_all ? hidden : needed;
    if (in.count > 0) run_layer(index, in, out, per_layer_vectors);
  }
  write_tap(taps, num_layers, hidden, model_.final_norm);
  if (needed.count > 0) write_logits(needed, logits, panels);
}

Rows Decoder::embed() {
  return start_rows(0, [&](int index, float* row) {
    model_.embedding.unpack_row(work_.kernels, batch_.tokens[index].id, row);
    for (float& value : std::span(row, hidden_size_)) value *= model_.embedding_scale;
  });
}

void Decoder::write_logits(Rows hidden, float* logits, std::span<const int> panels) {
  const Matrix& head = model_.lm_head;
  const Inputs inputs = work_.inputs_for({&head}, hidden, model_.final_norm);
  const Rows out{logits, logits_stride(), hidden.count};
  const bool is_scaled = model_.logit_scale != 1 || model_.logit_cap > 0;
  if (!panels.empty()) std::fill_n(logits, size_t(out.count) * out.stride, -INFINITY);
  const int num_panels = panels.empty() ? head.num_panels() : int(panels.size());
  const double work = product_work(head, out.count) * num_panels / head.num_panels();
  work_.parallel_for({"logits", num_panels, work, size_t(out.count) * kBlock}, [&](int item, float* sums) {
    const int panel = panels.empty() ? item : panels[item];
    head.multiply(work_.kernels, panel, inputs.of(head), sums);
    if (is_scaled) work_.kernels.scale_logits(sums, out.count * kBlock, model_.logit_scale, model_.logit_cap);
    for (int row = 0; row < out.count; ++row) std::copy_n(sums + row * kBlock, kBlock, out[row] + panel * kBlock);
  });
}

void Decoder::write_tap(const Taps& taps, int tap, Rows hidden, const RmsNorm& norm) {
  for (size_t column = 0; column < taps.indices.size(); ++column) {
    if (taps.indices[column] != tap) continue;
    for (int row = 0; row < hidden.count; ++row) {
      float* result = &taps.hidden[(row * taps.indices.size() + column) * hidden_size_];
      norm.run(work_.kernels, hidden[row], hidden_size_, result, hidden_size_);
    }
  }
}

void Decoder::forward(std::span<const ForwardInput> inputs, std::span<float> logits, const Taps& taps,
                      std::span<const int> panels) {
  const std::lock_guard lock(pool_->in_use);
  check(inputs, logits.size(), taps);
  for (const int panel : panels) require(0 <= panel && panel < model_.lm_head.num_panels(), "a panel is out of range");
  run_pass(inputs, [&] { run(logits.data(), taps, panels); });
}

void Decoder::check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const {
  const auto [num_rows, num_logits_rows] = check_inputs(inputs);
  for (const ForwardInput& input : inputs) {
    for (const int id : input.tokens)
      require(0 <= id && id < model_.embedding.num_outputs, "a token id is out of range");
  }
  require(num_logits_rows * logits_stride() <= num_logits, "the array for the logits is too small");
  for (const int tap : taps.indices) {
    require(0 <= tap && tap <= int(layers_.size()), "a tap must be from 0 to the number of layers");
  }
  require(num_rows * taps.indices.size() * hidden_size_ <= taps.hidden.size(), "the array for the taps is too small");
}

static std::vector<Layer> first_layers(const std::vector<Layer>& layers, int count) {
  require(0 <= count && count <= int(layers.size()), "the model has fewer layers than that");
  return {layers.begin(), count ? layers.begin() + count : layers.end()};
}

Decoder::Decoder(const Model& model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool, int num_layers)
    : LayerStack(first_layers(model.layers, num_layers), model.embedding.num_inputs, kernels, pool), model_(model) {
  model_.layers.clear();
  model_.lm_head.require_shape(model_.lm_head.num_outputs, hidden_size_);
  model_.final_norm.require_size_if_present(hidden_size_);
  const auto& per_layer = model_.per_layer_embedding;
  if (per_layer) per_layer->check(model_.embedding.num_outputs, hidden_size_, int(model.layers.size()));
  for (const Layer& layer : layers_) {
    require(!layer.per_layer_input || per_layer, "a per-layer input needs per-layer embeddings");
    if (layer.per_layer_input) layer.per_layer_input->check(hidden_size_, per_layer->size());
    if (const Attention* attention = std::get_if<Attention>(&layer.mixer)) {
      require(attention->query.num_inputs == hidden_size_, "a matrix has the wrong shape");
      require(!attention->sees_whole_block, "a decoder's attention must be causal");
    }
  }
}

}  // namespace specrace
