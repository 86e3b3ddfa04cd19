// A decoder-only transformer, built from the blocks in layers/. Python enters it once per forward pass.
#pragma once

#include "layers/attention.h"
#include "layers/mlp.h"

namespace specrace {

// Each block reads the residual stream through its norm, and adds its output to it.
struct Layer {
  RmsNorm attention_norm;
  Attention attention;
  RmsNorm mlp_norm;
  Mlp mlp;
};

struct Model {
  Matrix embedding;
  std::vector<Layer> layers;
  RmsNorm final_norm;
  Matrix lm_head;
};

// These hidden states are asked for. Tap i is the input of layer i, and the last is the output of the final norm.
struct Taps {
  std::span<const int> indices;
  std::span<float> hidden;  // [input token][tap][hidden_size]
};

class Decoder {
 public:
  Decoder(Model model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool);

  KvCache new_cache() const { return KvCache(cache_layout_, cache_pages_); }
  size_t cache_bytes_per_token() const { return cache_layout_->page_bytes / kBlock; }
  int logits_stride() const { return padded(model_.lm_head.num_outputs); }

  // Writes a row for each logits index, logits_stride() apart. If it throws, the caches are as they were.
  void forward(std::span<const ForwardInput> inputs, std::span<float> logits, const Taps& taps = {});

 private:
  void check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const;
  void run(float* logits, const Taps& taps);
  Rows embed();
  void write_tap(const Taps& taps, int tap, Rows hidden, const RmsNorm& norm = {});

  Model model_;
  const int hidden_size_;
  std::vector<Rope> ropes_;  // Layers with equal RoPE tables share one, so its angles are computed once per call.
  std::shared_ptr<CacheLayout> cache_layout_ = std::make_shared<CacheLayout>();
  std::shared_ptr<PagePool> cache_pages_;
  const std::shared_ptr<ThreadPool> pool_;
  Batch batch_;
  Workspace work_;
  Scratch residual_;  // [row][hidden_size]
};

}  // namespace specrace
