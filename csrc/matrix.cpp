#include "matrix.h"

#include <algorithm>

#include "cpu.h"

namespace specrace {

Matrix::Matrix(Arena& arena, Format format, int num_outputs, int num_inputs, std::vector<float> bias)
    : format(format), num_outputs(num_outputs), num_inputs(num_inputs), bias_(std::move(bias)) {
  require(std::min(num_outputs, num_inputs) > 0 && std::max(num_outputs, num_inputs) < 1 << 24, "matrix size");
  require(bias_.empty() || int(bias_.size()) == num_outputs, "a bias has one value per output");
  if (!bias_.empty()) bias_.resize(padded(num_outputs));
  memory_ = arena.take(num_panels() * panel_bytes());
}

void Matrix::fill(const Kernels& kernels, int first_output, const StoredRows& rows) {
  require(first_output >= 0 && rows.num_rows <= num_outputs - first_output, "rows lie outside the matrix");
  require(rows.num_columns == num_inputs, "rows have the wrong length");
  const bool reaches_end = first_output + rows.num_rows == num_outputs;
  require(first_output % kBlock == 0 && (reaches_end || rows.num_rows % kBlock == 0), "rows must be whole panels");
  require(format == rows.format || (format != Format::f16 && format != Format::bf16), "16-bit weights stay as stored");

  const FlushDenormals flush;
  const size_t row_bytes = size_t(num_inputs) * (rows.format == Format::f32 ? 4 : 2);
  for (int row = 0; row < rows.num_rows; row += kBlock) {
    const StoredRows part{rows.format, rows.data + row * row_bytes, std::min(kBlock, rows.num_rows - row), num_inputs};
    kernels.pack(part, panel((first_output + row) / kBlock));
  }
}

void Matrix::multiply(const Kernels& kernels, int panel_index, const Inputs& inputs, float* sums) const {
  if (bias_.empty()) {
    std::fill_n(sums, inputs.num_rows * kBlock, 0.f);
  } else {
    const float* bias = &bias_[panel_index * kBlock];
    for (int row = 0; row < inputs.num_rows; ++row) std::copy_n(bias, kBlock, sums + row * kBlock);
  }
  kernels.multiply(panel(panel_index), inputs, sums);
}

}  // namespace specrace
