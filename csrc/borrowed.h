// A product with PyTorch's own bf16 weights, on PyTorch's own threads.
#pragma once

#include <span>

#include "kernels.h"

namespace specrace {

struct BorrowedProduct {
  std::span<const uint16_t> weights, inputs;  // rows of `size` values
  size_t size;
  float* results;  // [row of inputs][row of weights]
};

void multiply_borrowed(const Kernels& kernels, int num_threads, const BorrowedProduct& product);

}  // namespace specrace
