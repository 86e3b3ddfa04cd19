// What a draft head needs beside the target's weights. Python wires these together, as each kind of head has its own
// way.
#pragma once

#include "layer_stack.h"

namespace specrace {

// A caller's array of [row][column], without padding.
struct Array {
  float* data = nullptr;
  int num_rows = 0, num_columns = 0;

  Rows rows() const { return {data, num_columns, num_rows}; }
  void require_shape(size_t rows, size_t columns) const {
    require(size_t(num_rows) == rows && size_t(num_columns) == columns, "an array has the wrong shape");
  }
};

// A head's layers take hidden states in place of tokens.
class HeadLayers : public LayerStack {
 public:
  HeadLayers(std::vector<Layer> layers, int hidden_size, const Kernels& kernels, std::shared_ptr<ThreadPool> pool,
             const LayerStack* target);

  // Runs `hidden` through the layers, and writes a row of `out` for each logits index. If there are `attention_inputs`,
  // the first layer's attention reads them in place of `hidden`. A borrowed cache is only read, and every token then
  // stands at the position after its text.
  void run(std::span<const ForwardInput> inputs, Array hidden, Array attention_inputs, Array out);

  // Writes what one half of a layer makes of `rows`, without the layer's norms and residual stream.
  void run_sublayer(std::span<const ForwardInput> inputs, int index, bool is_attention, Array rows, Array out);

  // Has every layer cache the keys and values of the same rows, without its norm.
  void store(std::span<const ForwardInput> inputs, Array rows);

 private:
  const Attention& attention(int index) const { return std::get<Attention>(layers_[index].mixer); }
  void check_blocks() const;

  const bool borrows_cache_;
};

// Operations that work on each row alone, for heads and for models that run partly on a GPU.
class RowOperations {
 public:
  RowOperations(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, int hidden_size)
      : pool_(pool), work_(kernels, *pool, hidden_size) {}

  // Writes the 32 outputs of each of these panels side by side. `scale` and `cap` work as they do for logits.
  void multiply(const Matrix& matrix, Array in, std::span<const int> panels, float scale, float cap, Array out);
  // Writes the weights of these outputs times `scale`, each padded to whole blocks.
  void look_up(const Matrix& matrix, std::span<const int> outputs, float scale, Array out);
  // Adds its output to rows of the residual stream, which must be padded to whole blocks.
  void add_feed_forward(const FeedForward& half, Array rows);
  void normalize(const RmsNorm& norm, Array in, Array out) const;
  // The rows must be padded to whole blocks.
  void apply_silu(Array rows) const;

 private:
  const std::shared_ptr<ThreadPool> pool_;
  Workspace work_;
};

}  // namespace specrace
