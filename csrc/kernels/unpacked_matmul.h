// Products with bf16 weights that lie as PyTorch keeps them, a row for each output, so that they need no packed copy.
//
// Each sum is spread over a vector's lanes, so its bits depend on the instruction set. Only the transformers back
// end uses this.

// A vector of bf16 pairs holds two vectors of floats.
template <int kHalf>
INLINE F32 half_of_pairs(const uint16_t* pairs) {
  return (F32)(kHalf ? load<U32>(pairs) & 0xffff0000 : load<U32>(pairs) << 16);
}

void widen(const uint16_t* values, size_t size, float* result) {
  for (size_t k = 0; k < size; k += 2 * kLanes) {
    store(result + k, half_of_pairs<0>(values + k));
    store(result + k + kLanes, half_of_pairs<1>(values + k));
  }
}

template <int kHalf, int R>
INLINE void add_half(F32 (&sums)[R][kUnpackedOutputs], const uint16_t* weights, const float* inputs, size_t size) {
  F32 floats[kUnpackedOutputs];
  UNROLL for (int o = 0; o < kUnpackedOutputs; ++o) floats[o] = half_of_pairs<kHalf>(weights + o * size);
  UNROLL for (int r = 0; r < R; ++r) {
    const F32 input = load<F32>(inputs + r * size + kHalf * kLanes);
    UNROLL for (int o = 0; o < kUnpackedOutputs; ++o) sums[r][o] = fma(floats[o], input, sums[r][o]);
  }
}

template <int R>
INLINE void unpacked_tile(const uint16_t* weights, const float* inputs, size_t size, float* results, size_t stride) {
  F32 sums[R][kUnpackedOutputs] = {};
  const uintptr_t next = reinterpret_cast<uintptr_t>(weights + kUnpackedOutputs * size);
  for (size_t k = 0; k < size; k += 2 * kLanes) {
    for (int line = 0; line < kLanes / 4; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + 2 * kUnpackedOutputs * k + 64 * line));
    }
    add_half<0>(sums, weights + k, inputs + k, size);
    asm("" : "+r"(weights));  // The barrier forces a second load, because there are no registers to keep them in.
    add_half<1>(sums, weights + k, inputs + k, size);
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int o = 0; o < kUnpackedOutputs; ++o) {
      float total = 0;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) total += sums[r][o][lane];
      results[r * stride + o] = total;
    }
  }
}

void multiply_unpacked(const uint16_t* weights, const float* inputs, int num_rows, size_t size, float* results,
                       size_t stride) {
  int row = 0;
  for (; row + 2 <= num_rows; row += 2) {
    unpacked_tile<2>(weights, inputs + row * size, size, results + row * stride, stride);
  }
  if (row < num_rows) unpacked_tile<1>(weights, inputs + row * size, size, results + row * stride, stride);
}
