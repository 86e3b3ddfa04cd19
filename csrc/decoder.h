// A decoder-only transformer, built from the blocks in layers/. Python enters it once per forward pass.
#pragma once

#include <variant>

#include "layers/attention.h"
#include "layers/gated_delta.h"
#include "layers/moe.h"
#include "layers/per_layer_embedding.h"

namespace specrace {

// The mixer lets tokens see each other, and the feed-forward block works on each alone. Both read the residual stream
// through a norm, and add their output to it.
struct Layer {
  using Mixer = std::variant<Attention, GatedDelta>;
  using FeedForward = std::variant<Mlp, Moe, MlpBesideMoe>;

  RmsNorm mixer_norm;
  Mixer mixer;
  RmsNorm feed_forward_norm;
  FeedForward feed_forward;

  RmsNorm mixer_output_norm = {}, feed_forward_output_norm = {};
  float residual_scale = 1;  // It multiplies both outputs before they are added.
  std::optional<PerLayerInput> per_layer_input = {};
  float output_scale = 1;  // It multiplies the residual stream at the layer's end.
};

struct Model {
  Matrix embedding;
  std::vector<Layer> layers;
  RmsNorm final_norm;
  Matrix lm_head;

  float embedding_scale = 1, logit_scale = 1;
  float logit_cap = 0;  // If it is positive, each logit x becomes cap * tanh(x / cap).
  std::optional<PerLayerEmbedding> per_layer_embedding = {};
};

// These hidden states are asked for. Tap i is the input of layer i, and the last is the output of the final norm.
struct Taps {
  std::span<const int> indices;
  std::span<float> hidden;  // [input token][tap][hidden_size]
};

class Decoder {
 public:
  Decoder(Model model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool);

  KvCache new_cache() const { return KvCache(cache_layout_); }
  const CacheLayout& cache_layout() const { return *cache_layout_; }
  int logits_stride() const { return padded(model_.lm_head.num_outputs); }

  // Writes a row for each logits index, logits_stride() apart. If it throws, the caches are as they were, except that
  // running out of memory halfway leaves those of a recurrent model fit only to be emptied.
  void forward(std::span<const ForwardInput> inputs, std::span<float> logits, const Taps& taps = {});

 private:
  void prepare_layer(int index);
  void check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const;
  void run(float* logits, const Taps& taps);
  Rows embed();
  void run_layer(int index, Rows in, Rows out, Rows per_layer_vectors);
  void write_logits(Rows hidden, float* logits);
  void write_tap(const Taps& taps, int tap, Rows hidden, const RmsNorm& norm = {});

  Model model_;
  const int hidden_size_;
  std::vector<Rope> ropes_;  // Layers with equal RoPE tables share one, so its angles are computed once per call.
  std::shared_ptr<CacheLayout> cache_layout_ = std::make_shared<CacheLayout>();
  int last_caching_layer_ = 0;  // The layers after it only read the cache.
  const std::shared_ptr<ThreadPool> pool_;
  Batch batch_;
  Workspace work_;
  Scratch residual_, per_layer_vectors_;
};

}  // namespace specrace
