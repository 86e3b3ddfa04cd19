// Layers that share a cache. A decoder puts an embedding before them and an output layer after, and a draft head has
// parts of its own there.
#pragma once

#include <variant>

#include "layers/attention.h"
#include "layers/gated_delta.h"
#include "layers/moe.h"
#include "layers/per_layer_embedding.h"
#include "layers/short_convolution.h"
#include "runtime/cpu.h"

namespace specrace {

// The half of a layer that works on each token alone. It can stay on the CPU while the mixer runs on a GPU.
struct FeedForward {
  using Block = std::variant<Mlp, Moe, MlpBesideMoe>;

  RmsNorm norm;
  Block block;
  RmsNorm output_norm = {};
  float residual_scale = 1;

  void check(int hidden_size) const;
  void run(Rows hidden, Workspace& work) const;
};

// The mixer lets tokens see each other. Both halves read the residual stream through a norm, and add their output to
// it.
struct Layer {
  // A mixer's `prepare` checks it, and finds its place in the cache. Its `run` takes in norm(in), which has a row for
  // each token of the batch, and adds its output to `out`, which is `in` or a subset of it. All but attention are
  // recurrent.
  using Mixer = std::variant<Attention, GatedDelta, ShortConvolution>;

  RmsNorm mixer_norm;
  Mixer mixer;
  FeedForward feed_forward;

  RmsNorm mixer_output_norm = {};
  float residual_scale = 1;  // The factor for the mixer's output before it is added.
  std::optional<PerLayerInput> per_layer_input = {};
  float output_scale = 1;  // The factor for the residual stream at the layer's end.
};

class LayerStack {
 public:
  KvCache new_cache() const { return KvCache(cache_layout_); }
  const CacheLayout& cache_layout() const { return *cache_layout_; }

 protected:
  // With a `target`, the layers have no keys or values, and each `kv_source` is a layer of the target.
  LayerStack(std::vector<Layer> layers, int hidden_size, const Kernels& kernels, std::shared_ptr<ThreadPool> pool,
             const LayerStack* target = nullptr);

  auto check_inputs(std::span<const ForwardInput> inputs) const {
    return specrace::check_inputs(inputs, cache_layout_);
  }

  template <class Body>
  void run_pass(std::span<const ForwardInput> inputs, const Body& body) {
    const FlushDenormals flush;
    batch_.run(inputs, body);
  }

  // Returns the residual stream, of which fill(token index, row) writes each row. The same parallel job computes the
  // RoPE angles, for the tokens' positions plus `shift`.
  template <class Fill>
  Rows start_rows(int shift, const Fill& fill) {
    const Rows hidden = rows_in(residual_, int(batch_.tokens.size()), hidden_size_);
    for (size_t i = 0; i < ropes_.size(); ++i) work_.rope_angles[i].reserve(hidden.count * ropes_[i].size());
    work_.parallel_for({"embedding", hidden.count, 8 * kWorkPerFloat * hidden.count * hidden_size_},
                       [&](int row, float*) {
                         fill(row, hidden[row]);
                         for (size_t i = 0; i < ropes_.size(); ++i) {
                           ropes_[i].write_angles(batch_.tokens[row].position + shift,
                                                  work_.rope_angles[i].data() + row * ropes_[i].size());
                         }
                       });
    return hidden;
  }

  // The mixer takes in the rows of `in`. Only the residual stream's rows in `out` get the layer's output.
  void run_layer(int index, Rows in, Rows out, Rows per_layer_vectors = {});

  std::vector<Layer> layers_;
  const int hidden_size_;
  int last_caching_layer_ = 0;  // The layers after it only read the cache.
  const std::shared_ptr<ThreadPool> pool_;
  Batch batch_;
  Workspace work_;

 private:
  void prepare_layer(int index, const LayerStack* target);

  std::vector<Rope> ropes_;  // Layers with equal RoPE tables share one, so its angles are computed once per call.
  std::shared_ptr<CacheLayout> cache_layout_;
  Scratch residual_;
};

}  // namespace specrace
