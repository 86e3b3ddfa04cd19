// What each weight format means for a product: how activations are rounded, and how a block joins the sums.
//
// Order of summation, for every output:
//   f32, f16   one fused multiply-add per input, in input order
//   bf16       the same, but the odd input of each pair goes first, as in vdpbf16ps
//   q8, q4     each block's exact integer sum, times (weight scale * input scale), in block order
//
// `add_block<R, V>` works on R rows and V vectors of outputs, starting at output `column`.

// Asks memory for weights well before they are used, at the pace at which the tiles work.
struct Prefetcher {
  uintptr_t next;   // not a pointer, because it runs past the matrix's end
  unsigned stride;  // per call: a cache line, or a part of one when several tiles read the same weights

  INLINE void lines(int count) {
    UNROLL for (int i = 0; i < count; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(next));
      next += stride;
    }
  }
};

// Compilers like to unroll a whole block and hoist its loads, and then run out of registers.
#define NO_UNROLL _Pragma("GCC unroll 1")

template <int R, int V>
INLINE void multiply_add(F32 (&sums)[R][V], const F32 (&weights)[V], const float* inputs) {
  UNROLL for (int r = 0; r < R; ++r) {
    const F32 input = splat(inputs[r * kBlock]);
    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(weights[v], input, sums[r][v]);
  }
}

template <Format F>
struct FloatFormat {
  static constexpr Format kFormat = F;
  static constexpr int kWeightBytes = F == Format::f32 ? 4 : 2;
  struct Input {
    float values[kBlock];
  };

  static INLINE void encode(const float* values, Input& input) { __builtin_memcpy(&input, values, sizeof input); }

  static INLINE F32 load_weights(const std::byte* block, int index) {
    return F == Format::f32 ? load<F32>(block + 4 * index) : load_half(block + 2 * index);
  }

  static INLINE void store_weights(std::byte* block, int index, F32 weights) {
    F == Format::f32 ? store(block + 4 * index, weights) : store_half(block + 2 * index, weights);
  }

  template <int R, int V>
  static INLINE void add_block(F32 (&sums)[R][V], const std::byte* block, int column, const Input* x,
                               Prefetcher& ahead) {
    NO_UNROLL for (int k = 0; k < kBlock; ++k) {
      ahead.lines(kWeightBytes / 2);
      F32 weights[V];
      UNROLL for (int v = 0; v < V; ++v) weights[v] = load_weights(block, k * kBlock + column + v * kLanes);
      multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k);
    }
  }
};

// The bits of the nearest bf16, ties to even, in the high half.
INLINE uint32_t round_to_bf16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  return value != value ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

struct Bf16Format {
  static constexpr Format kFormat = Format::bf16;

#ifdef SPECRACE_BF16_PAIRS
  struct Input {
    uint16_t values[kBlock];
  };

  static INLINE void encode(const float* values, Input& input) {
    for (int k = 0; k < kBlock; ++k) input.values[k] = round_to_bf16(values[k]) >> 16;
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const std::byte* pairs, const Input* x, int k) {
    U32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = load<U32>(pairs + v * sizeof(U32));
    UNROLL for (int r = 0; r < R; ++r) {
      const U32 input = splat_bits(load<uint32_t>(x[r].values + k));
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = dot_pairs(sums[r][v], weights[v], input);
    }
  }
#else
  using Input = FloatFormat<Format::f32>::Input;

  static INLINE void encode(const float* values, Input& input) {
    for (int k = 0; k < kBlock; ++k) input.values[k] = bits_as<float>(round_to_bf16(values[k]));
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const std::byte* pairs, const Input* x, int k) {
    F32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(load<U32>(pairs + v * sizeof(U32)) & 0xffff0000);
    multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k + 1);
    asm("" : "+r"(pairs));  // load them again: AVX2 has no registers to spare for keeping them
    UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(load<U32>(pairs + v * sizeof(U32)) << 16);
    multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k);
  }
#endif

  template <int R, int V>
  static INLINE void add_block(F32 (&sums)[R][V], const std::byte* block, int column, const Input* x,
                               Prefetcher& ahead) {
    NO_UNROLL for (int k = 0; k < kBlock; k += 2) {
      ahead.lines(2);
      add_pair(sums, block + 2 * k * kBlock + 4 * column, x, k);
    }
  }
};

template <Format F>
struct IntegerFormat {
  static constexpr Format kFormat = F;
  static constexpr bool kNibbles = F == Format::q4;
  static constexpr size_t kScalesAt = kBlockBytes[int(F)] - 2 * kBlock;
  struct Input {
    int8_t values[kBlock];
    float scale;
    int32_t correction;  // cancels the offset that makes the weights unsigned
  };

  static INLINE void encode(const float* values, Input& input) {
    // Magnitudes compare as integers, with NaN on top, so a NaN reaches the scale and is not lost.
    int32_t top = 0;
    for (int k = 0; k < kBlock; ++k) top = larger(top, load<int32_t>(values + k) & 0x7fffffff);
    const float largest = bits_as<float>(top);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    int8_t rounded[kBlock];
    int32_t sum = 0;
    for (int k = 0; k < kBlock; ++k) {
      rounded[k] = int8_t(bits_as<uint32_t>(values[k] * inverse + kRounder));
      sum += rounded[k];
    }
    __builtin_memcpy(input.values, rounded, kBlock);
    input.scale = largest * (1.f / 127);
    input.correction = -sum * (kNibbles ? 8 : kByteOffset);
  }

  template <int R, int V>
  static INLINE void add_quad(I32 (&sums)[R][V], const std::byte* quads, int shift, const Input* x, int k) {
    U32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) {
      weights[v] = load<U32>(quads + v * sizeof(U32));
      if (kNibbles) weights[v] = weights[v] >> shift & 0x0f0f0f0f;
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const U32 input = splat_bits(load<uint32_t>(x[r].values + k));
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = kNibbles ? dot_nibbles(sums[r][v], weights[v], input) : dot_bytes(sums[r][v], weights[v], input);
      }
    }
  }

  // The integer sums take the registers, so `sums` ([row][32]) stays in memory.
  template <int R, int V>
  static INLINE void add_block(float* sums, const std::byte* block, int column, const Input* x, Prefetcher& ahead) {
    I32 exact[R][V] = {};
    const std::byte* quads = block + 4 * column;
    NO_UNROLL for (int k = 0; k < kBlock; k += kNibbles ? 8 : 4, quads += 4 * kBlock) {
      ahead.lines(2);
      add_quad(exact, quads, 0, x, k);
      if (kNibbles) add_quad(exact, quads, 4, x, k + 4);
    }
    ahead.lines(1);
    F32 scales[V];
    UNROLL for (int v = 0; v < V; ++v) scales[v] = load_half(block + kScalesAt + 2 * (column + v * kLanes));
    UNROLL for (int r = 0; r < R; ++r) {
      const Input& input = x[r];
      const int32_t correction = kNibbles || kByteOffset ? input.correction : 0;
      const float scale = input.scale;
      UNROLL for (int v = 0; v < V; ++v) {
        const I32 total = (kNibbles ? nibble_total(exact[r][v]) : exact[r][v]) + correction;
        float* sum = sums + r * kBlock + column + v * kLanes;
        store(sum, fma(to_float(total), scales[v] * scale, load<F32>(sum)));
      }
    }
  }
};

// Calls `action` with the struct for a format that is known only at run time.
template <class Action>
INLINE void with_format(Format format, Action action) {
  switch (format) {
    case Format::f32: return action(FloatFormat<Format::f32>{});
    case Format::f16: return action(FloatFormat<Format::f16>{});
    case Format::bf16: return action(Bf16Format{});
    case Format::q8: return action(IntegerFormat<Format::q8>{});
    case Format::q4: return action(IntegerFormat<Format::q4>{});
  }
}
