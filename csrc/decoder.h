// A decoder-only transformer, built from the blocks in layers/. Python enters it once per forward pass.
#pragma once

#include "layer_stack.h"

namespace specrace {

struct Model {
  Matrix embedding;
  std::vector<Layer> layers;
  RmsNorm final_norm;  // A model whose later layers run on a GPU has none, so its last tap is the residual stream.
  Matrix lm_head;

  float embedding_scale = 1, logit_scale = 1;
  float logit_cap = 0;  // If it is positive, each logit x becomes cap * tanh(x / cap).
  std::optional<PerLayerEmbedding> per_layer_embedding = {};
};

// The hidden states that are asked for. Tap i is the input of layer i, and the last is the output of the final norm.
struct Taps {
  std::span<const int> indices;
  std::span<float> hidden;  // [input token][tap][hidden_size]
};

class Decoder : public LayerStack {
 public:
  // If `num_layers` is positive, it runs only that many, and then the final norm and the output layer.
  Decoder(const Model& model, const Kernels& kernels, std::shared_ptr<ThreadPool> pool, int num_layers = 0);

  int logits_stride() const { return padded(model_.lm_head.num_outputs); }

  // Writes a row for each logits index, logits_stride() apart. If `panels` of the output layer are named, the tokens
  // of all others get -infinity.
  void forward(std::span<const ForwardInput> inputs, std::span<float> logits, const Taps& taps = {},
               std::span<const int> panels = {});

 private:
  void check(std::span<const ForwardInput> inputs, size_t num_logits, const Taps& taps) const;
  void run(float* logits, const Taps& taps, std::span<const int> panels);
  Rows embed();
  void write_logits(Rows hidden, float* logits, std::span<const int> panels);
  void write_tap(const Taps& taps, int tap, Rows hidden, const RmsNorm& norm = {});

  Model model_;  // Its layers are in the stack.
  Scratch per_layer_vectors_;
};

}  // namespace specrace
