// What each weight format means for a product: how activations are rounded, and how a block joins the sums.
//
// Every output is summed in this order:
//   f32, f16   one fused multiply-add per input, in input order
//   bf16       the same, but the odd input of each pair goes first, as in vdpbf16ps
//   quantised  run by run: the exact integer sum times (scale * input scale), then the minimum times the inputs' sum
//
// `add_block<R, V>` and `add_group<R, V>` work on R rows and V vectors of outputs, starting at output `column`.

// Asks memory for weights well before they are used, at the pace at which the tiles work.
struct Prefetcher {
  uintptr_t next;   // This is not a pointer, because it runs past the matrix's end.
  unsigned stride;  // This is a cache line, or a part of one when several tiles read the same weights.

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
  static constexpr int kWeightBytes = float_bytes(F);
  struct Input {
    float values[kBlock];
  };

  static INLINE void store_input(const float* values, Input& input) { __builtin_memcpy(&input, values, sizeof input); }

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

// Returns the bits of the nearest bf16 in the high half. Ties round to even.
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

  static INLINE void store_input(const float* values, Input& input) {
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

  static INLINE void store_input(const float* values, Input& input) {
    for (int k = 0; k < kBlock; ++k) input.values[k] = bits_as<float>(round_to_bf16(values[k]));
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const std::byte* pairs, const Input* x, int k) {
    F32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(load<U32>(pairs + v * sizeof(U32)) & 0xffff0000);
    multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k + 1);
    asm("" : "+r"(pairs));  // This forces a second load, because AVX2 has no registers to keep the pairs in.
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

// All quantised formats take their inputs in this form, so matrices that share inputs may differ in format.
struct Int8Input {
  int8_t values[kBlock];
  float scale;
  float sums[3];  // These sum all the values, their first half, and their second half.
};

INLINE void quantize_to_int8(const float* values, Int8Input& input) {
  // Magnitudes compare as integers, with NaN on max_bits, so a NaN reaches the scale and is not lost.
  int32_t max_bits = 0;
  for (int k = 0; k < kBlock; ++k) max_bits = larger(max_bits, load<int32_t>(values + k) & 0x7fffffff);
  const float largest = bits_as<float>(max_bits);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  int8_t rounded[kBlock];
  for (int k = 0; k < kBlock; ++k) rounded[k] = int8_t(bits_as<uint32_t>(values[k] * inverse + kRounder));
  int32_t first = 0, second = 0;
  for (int k = 0; k < kBlock / 2; ++k) {
    first += rounded[k];
    second += rounded[k + kBlock / 2];
  }
  __builtin_memcpy(input.values, rounded, kBlock);
  input.scale = largest * (1.f / 127);
  input.sums[0] = float(first + second);
  input.sums[1] = float(first);
  input.sums[2] = float(second);
}

// Returns four values of kBits bits in each lane, one to a byte.
template <int kBits>
INLINE U32 quad_in_plane(const std::byte* plane, unsigned quad, int column) {
  constexpr unsigned kQuadsPerWord = 8 / kBits, kMask = 0x01010101u * ((1 << kBits) - 1);
  return load<U32>(plane + quad / kQuadsPerWord * kWordBytes + 4 * column) >> quad % kQuadsPerWord * kBits & kMask;
}

// Returns the quant that each index of a format's table stands for.
template <Format F>
INLINE U32 quants_for(U32 indices) {
  // Where dot_bytes flips the top bits, flipping them in the table and again here lets the compiler drop both.
  constexpr uint32_t kFlip = layout_of(F).zero == 128 ? 128 - kByteOffset : 0;
  struct Bytes {
    uint8_t values[16];
  };
  static constexpr Bytes kQuants = [] {
    Bytes quants{};
    for (int i = 0; i < 16; ++i) quants.values[i] = (layout_of(F).table.values[i] + layout_of(F).zero) ^ kFlip;
    return quants;
  }();
  return look_up(kQuants.values, indices) ^ kFlip * 0x01010101u;
}

// In this struct, `run` is an index from the start of a group.
template <Format F>
struct QuantizedFormat {
  static constexpr Format kFormat = F;
  static constexpr QuantLayout kLayout = layout_of(F);
  static constexpr int kLowBits = kLayout.low_bits, kHighBits = kLayout.high_bits;
  static constexpr bool kHasTable = kLayout.table.size > 0;
  static constexpr int kBits = !kHasTable ? kLowBits + kHighBits : kLayout.zero == 128 ? 8 : 7;  // A quant fits these.
  static constexpr unsigned kRunsPerBlock = kLayout.runs_per_block;
  static constexpr unsigned kRunsPerGroup = kRunsPerBlock * kLayout.blocks_per_group;
  static constexpr bool kHasMinimum = kLayout.num_terms == 2;
  enum Term { kScale, kMinimum };
  using Input = Int8Input;

  static INLINE void store_input(const float* values, Input& input) { quantize_to_int8(values, input); }

  static INLINE U32 quants(const std::byte* planes, unsigned quad, int column) {
    U32 result = quad_in_plane<kLowBits>(planes, quad, column);
    if constexpr (kHighBits > 0) {
      result |= quad_in_plane<kHighBits>(planes + kLowBits * kWordBytes, quad, column) << kLowBits;
    }
    if constexpr (kHasTable) result = quants_for<F>(result);
    return result;
  }

  // Returns a run's scale or minimum. The product is exact, because 11 bits times 8 bits fit a float.
  static INLINE F32 term(Term which, const std::byte* group, unsigned run, int column) {
    const std::byte* factors = group + 2 * (which * kBlock + column);
    const F32 factor = kLayout.has_bf16_factors ? load_bf16(factors) : load_half(factors);
    if (num_multipliers(kLayout) == 0) return factor;
    const unsigned index = which * kRunsPerGroup + run;
    const U32 quad = quad_in_plane<8>(group + multipliers_at(kLayout), index / 4, column);
    return factor * to_float((I32)(quad << (24 - 8 * (index % 4))) >> 24);
  }

  // Returns the weights that input k of a group has for a vector of outputs, as real numbers.
  static INLINE F32 weights(const std::byte* group, unsigned k, int column) {
    const unsigned run = k * kRunsPerBlock / kBlock;
    const U32 quad = quants(group + quants_at(kLayout, k / kBlock), k % kBlock / 4, column);
    const F32 scaled = to_float((I32)(quad >> 8 * (k % 4) & 255) - kLayout.zero) * term(kScale, group, run, column);
    return kHasMinimum ? scaled + term(kMinimum, group, run, column) : scaled;
  }

  static INLINE I32 dot(I32 sum, U32 w, U32 x) {
    return kBits <= 4 ? dot_nibbles(sum, w, x) : kBits < 8 ? dot_small(sum, w, x) : dot_bytes(sum, w, x);
  }

  template <int R, int V>
  static INLINE void add_quad(I32 (&sums)[R][V], const std::byte* planes, unsigned quad, int column, const Input* x) {
    U32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = quants(planes, quad, column + v * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const U32 input = splat_bits(load<uint32_t>(x[r].values + size_t(4) * quad));
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = dot(sums[r][v], weights[v], input);
    }
  }

  // The integer sums take the registers, so `sums` ([row][32]) stays in memory.
  template <int R, int V>
  static INLINE void add_run(float* sums, const std::byte* group, unsigned run, int column, const Input* x,
                             Prefetcher& ahead) {
    constexpr unsigned kQuadsPerWord = 8 / kLowBits, kWordsPerRun = kLowBits / kRunsPerBlock;
    const unsigned part = run % kRunsPerBlock;
    const std::byte* planes = group + quants_at(kLayout, run / kRunsPerBlock);
    I32 exact[R][V] = {};
    NO_UNROLL for (unsigned word = part * kWordsPerRun; word < (part + 1) * kWordsPerRun; ++word) {
      ahead.lines(2);
      UNROLL for (unsigned i = 0; i < kQuadsPerWord; ++i) add_quad(exact, planes, word * kQuadsPerWord + i, column, x);
    }
    ahead.lines(2 * kHighBits / kRunsPerBlock);

    // The products took the quants as unsigned. Every number that undoes this is below 2^24, so floats are exact.
    constexpr float kZero = kBits == 8 ? kByteOffset : kLayout.zero;
    UNROLL for (int v = 0; v < V; ++v) {
      const int at = column + v * kLanes;
      const F32 scale = term(kScale, group, run, at), minimum = kHasMinimum ? term(kMinimum, group, run, at) : F32{};
      UNROLL for (int r = 0; r < R; ++r) {
        const float x_scale = x[r].scale, input_sum = x[r].sums[kRunsPerBlock - 1 + part];
        F32 total = to_float(kBits <= 4 ? nibble_total(exact[r][v]) : exact[r][v]);
        if (kZero != 0) total = fma(splat(-kZero), splat(input_sum), total);
        F32 sum = fma(total, scale * x_scale, load<F32>(sums + r * kBlock + at));
        if (kHasMinimum) sum = fma(minimum * x_scale, splat(input_sum), sum);
        store(sums + r * kBlock + at, sum);
      }
    }
  }

  // The inputs of successive blocks lie `stride` apart.
  template <int R, int V>
  static INLINE void add_group(float* sums, const std::byte* group, int column, const Input* x, int stride,
                               Prefetcher& ahead) {
    ahead.lines(quants_at(kLayout, 0) / 64);
    NO_UNROLL for (unsigned run = 0; run < kRunsPerGroup; ++run) {
      add_run<R, V>(sums, group, run, column, x + run / kRunsPerBlock * stride, ahead);
    }
  }
};

template <Format F>
INLINE auto format_kernels() {
  if constexpr (is_quantized(F)) return QuantizedFormat<F>{};
  else if constexpr (F == Format::bf16) return Bf16Format{};
  else return FloatFormat<F>{};
}

// Calls `action` with the struct for a format that is known only at run time.
template <class Action>
INLINE void with_format(Format format, Action action) {
#define SPECRACE_CASE(name, ...) \
  case Format::name: return action(format_kernels<Format::name>());
  switch (format) { SPECRACE_WEIGHT_FORMATS(SPECRACE_CASE) }
}
