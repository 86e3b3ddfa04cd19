// A linear layer for the transformers back end, which runs on PyTorch's own bf16 weights and its own threads.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace specrace {

struct UnpackedProduct {
  std::span<const uint16_t> weights, inputs;  // [row][size]
  size_t size;
  float* results;  // [row of inputs][row of weights]
};

void multiply_unpacked(const Kernels& kernels, int num_threads, const UnpackedProduct& product);

}  // namespace specrace
