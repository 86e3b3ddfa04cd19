// A weight matrix, packed into panels.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/require.h"

namespace specrace {

// These rows are quantised already, in the parts that QuantLayout names.
struct QuantizedRows {
  std::span<const uint8_t> quants;      // [row][input]
  std::span<const uint16_t> factors;    // [row][group][term], the bits of fp16 or bf16
  std::span<const int8_t> multipliers;  // [row][group][term][run]
  int num_rows;
};

// Copies share the weights, which is how embeddings are tied.
class Matrix {
 public:
  Matrix(Arena& arena, Format format, int num_outputs, int num_inputs, std::vector<float> bias = {});

  // Fills the outputs from `first_output` on. Several threads may fill different panels at once.
  void fill(const Kernels& kernels, int first_output, const StoredRows& rows);
  void fill(int first_output, const QuantizedRows& rows);

  void require_shape(int outputs, int inputs) const {
    require(num_outputs == outputs && num_inputs == inputs, "a matrix has the wrong shape");
  }
  Panel panel(int index) const { return {format, memory_.get() + index * panel_bytes(), blocks_for(num_inputs)}; }
  int num_panels() const { return blocks_for(num_outputs); }
  size_t panel_bytes() const { return blocks_for(num_inputs) * block_bytes(format); }

  // Writes one output's weights, padded to whole blocks. That is how an embedding is looked up.
  void unpack_row(const Kernels& kernels, int output, float* weights) const {
    kernels.unpack(panel(output / kBlock), output % kBlock, weights);
  }

  // Sets sums[row][32] to one panel's bias plus its weights times the inputs.
  void multiply(const Kernels& kernels, int panel_index, const Activations& inputs, float* sums) const;

  Format format;
  int num_outputs, num_inputs;

 private:
  void require_whole_panels(int first_output, int num_rows) const;

  Memory memory_;
  std::vector<float> bias_;  // It is padded to whole blocks, or empty.
};

}  // namespace specrace
