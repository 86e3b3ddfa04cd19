#include "layers/workspace.h"

#include <algorithm>

namespace specrace {

void RmsNorm::run(const Kernels& kernels, const float* values, int size, float* result, int padded_size) const {
  if (weight.empty()) std::copy_n(values, size, result);
  else kernels.rms_norm(values, weight.data(), size, epsilon, result);
  std::fill(result + size, result + padded_size, 0.f);
}

Activations Workspace::inputs_for(const Matrix& matrix, Rows in, const RmsNorm& norm) {
  const int size = padded(matrix.num_inputs);
  const Activations inputs{matrix.format, inputs_.reserve(size_t(in.count) * size), in.count};
  const auto prepare = [&](int row, float* values) {
    norm.run(kernels, in[row], matrix.num_inputs, values, size);
    kernels.quantize_activations(values, 0, size / kBlock, inputs, row);
  };
  // One thread finishes a few rows sooner than it could tell another about them.
  if (size_t(in.count) * hidden_size_ >= 8192) parallel_for(in.count, size, prepare);
  else
    for (int row = 0; row < in.count; ++row) prepare(row, per_thread_[0].reserve(size));
  return inputs;
}

void Workspace::store_products(std::initializer_list<const Matrix*> matrices, const Activations& inputs, Rows out) {
  int num_panels = 0;
  for (const Matrix* matrix : matrices) num_panels += matrix->num_panels();
  parallel_for(num_panels, out.count * kBlock, [&](int item, float* sums) {
    auto matrix = matrices.begin();
    int panel = item;
    for (; panel >= (*matrix)->num_panels(); ++matrix) panel -= (*matrix)->num_panels();
    (*matrix)->multiply(kernels, panel, inputs, sums);
    for (int row = 0; row < out.count; ++row) std::copy_n(sums + row * kBlock, kBlock, out[row] + item * kBlock);
  });
}

void Workspace::add_product(const Matrix& matrix, const Activations& inputs, Rows out) {
  parallel_for(matrix.num_panels(), out.count * kBlock, [&](int panel, float* sums) {
    matrix.multiply(kernels, panel, inputs, sums);
    for (int row = 0; row < out.count; ++row) {
      float* totals = out[row] + panel * kBlock;
      for (int i = 0; i < kBlock; ++i) totals[i] += sums[row * kBlock + i];
    }
  });
}

}  // namespace specrace
