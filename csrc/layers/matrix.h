// A weight matrix, packed into panels.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/require.h"

namespace specrace {

// Rows that are quantised already, in the parts that QuantLayout names.
struct QuantizedRows {
  std::span<const uint8_t> quants;      // [row][input]
  std::span<const uint16_t> factors;    // [row][group][term], the bits of fp16 or bf16
  std::span<const int8_t> multipliers;  // [row][group][term][run]
  int num_rows;
};

// Copies share the weights, which is how embeddings are tied.
class Matrix {
 public:
  // A bf16 matrix may be compressed. It must then be read by the kernels that filled it.
  Matrix(Arena& arena, Format format, int num_outputs, int num_inputs, std::vector<float> bias = {},
         bool is_compressed = false);

  // Fills the outputs from `first_output` on. Several threads may fill different panels at once.
  void fill(const Kernels& kernels, int first_output, const StoredRows& rows);
  void fill(int first_output, const QuantizedRows& rows);

  void require_shape(int outputs, int inputs) const {
    require(num_outputs == outputs && num_inputs == inputs, "a matrix has the wrong shape");
  }
  int num_panels() const { return blocks_for(num_outputs); }
  size_t num_bytes() const { return compressed_ ? compressed_->num_bytes.load() : num_panels() * panel_bytes(); }

  // A GPU takes a copy of these. A compressed matrix has no bytes to give.
  Buffer bytes() const { return {memory_, memory_ ? num_bytes() : 0}; }
  const std::vector<float>& bias() const { return bias_; }

  // Writes one output's weights, padded to whole blocks. That is how an embedding is looked up.
  void unpack_row(const Kernels& kernels, int output, float* weights) const {
    (compressed_ ? kernels.unpack_compressed : kernels.unpack)(panel(output / kBlock), output % kBlock, weights);
  }

  // A product prefetches only what lies ahead of it in memory. So whoever jumps to another matrix calls this
  // beforehand.
  void prefetch(int panel_index) const {
    const std::byte* data = panel(panel_index).data;
    for (size_t at = 0; at < std::min<size_t>(panel_bytes() / 2, 2048); at += 64) __builtin_prefetch(data + at);
  }

  // Sets sums[row][32] to one panel's bias plus its weights times the inputs.
  void multiply(const Kernels& kernels, int panel_index, const Activations& inputs, float* sums) const;

  Format format;
  int num_outputs, num_inputs;

 private:
  // Compressed panels differ in size, so they get their memory as they are filled.
  struct CompressedPanels {
    Arena arena;
    std::vector<Memory> panels;
    std::atomic<size_t> num_bytes = 0;
  };

  Panel panel(int index) const {
    std::byte* data = compressed_ ? compressed_->panels[index].get() : memory_.get() + index * panel_bytes();
    return {format, data, blocks_for(num_inputs)};
  }
  size_t panel_bytes() const { return blocks_for(num_inputs) * block_bytes(format); }
  void require_whole_panels(int first_output, int num_rows) const;
  void fill_compressed(const Kernels& kernels, int first_panel, const StoredRows& rows);

  Memory memory_;
  std::shared_ptr<CompressedPanels> compressed_;
  std::vector<float> bias_;  // A bias is padded to whole blocks, or empty.
};

}  // namespace specrace
