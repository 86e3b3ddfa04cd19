// What each weight format means for a product: how activations are rounded, and how a block joins the sums.
//
// Every output is summed in this order:
//   f32, f16   one fused multiply-add per input, in input order
//   bf16       the same, but the odd input of each pair goes first, as in vdpbf16ps
//   quantised  run by run: the exact integer sum times (scale * input scale), then minimum * (input scale * input sum)
//
// `add_block<R, V>` and `add_group<R, V>` work on R rows and V vectors of outputs, starting at output `column`.

constexpr size_t kPrefetchBytes = 4096;

// Asks memory for weights well before they are used, at the pace at which the tiles work.
struct Prefetcher {
  uintptr_t next;   // The address is an integer, because it runs past the matrix's end.
  unsigned stride;  // A step is a cache line, or a part of one when several tiles read the same weights.

  INLINE void lines(int count) {
    UNROLL for (int i = 0; i < count; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(next));
      next += stride;
    }
  }
};

// A k-block is a range of blocks along the inputs, with their activations and the sums ([row][32]) that they add to.
template <class F>
struct KBlock {
  const std::byte* weights;
  int num_blocks;
  const typename F::Input* inputs;
  int num_rows;
  float* sums;
  int stride = num_rows;  // The inputs of successive blocks lie this far apart.
};

// Returns the first row's input for a block.
template <class F>
INLINE typename F::Input* inputs_at(const Activations& inputs, int block) {
  return static_cast<typename F::Input*>(inputs.data) + block * inputs.stride + inputs.first_row;
}

// Compilers like to unroll a whole block and hoist its loads, and then run out of registers.
#define NO_UNROLL _Pragma("GCC unroll 1")

// The next two functions move a tile between registers and `sums`, which lie as [row][32].
template <int R, int V>
INLINE void load_tile(F32 (&tile)[R][V], const float* sums) {
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) tile[r][v] = load<F32>(sums + r * kBlock + v * kLanes);
  }
}

template <int R, int V>
INLINE void store_tile(const F32 (&tile)[R][V], float* sums) {
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) store(sums + r * kBlock + v * kLanes, tile[r][v]);
  }
}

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

  // Returns the weights of the block's step-th multiply-add for a vector of outputs.
  static INLINE F32 widened(const std::byte* block, int step, int column) {
    return load_weights(block, step * kBlock + column);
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
  static INLINE void add_pair(F32 (&sums)[R][V], const U32 (&pairs)[V], const Input* x, int k) {
    UNROLL for (int r = 0; r < R; ++r) {
      const U32 input = splat_bits(load<uint32_t>(x[r].values + k));
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = dot_pairs(sums[r][v], pairs[v], input);
    }
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const std::byte* stored, const Input* x, int k) {
    U32 pairs[V];
    UNROLL for (int v = 0; v < V; ++v) pairs[v] = load<U32>(stored + v * sizeof(U32));
    add_pair(sums, pairs, x, k);
  }
#else
  using Input = FloatFormat<Format::f32>::Input;  // The values lie in the order in which they are summed.

  static INLINE void store_input(const float* values, Input& input) {
    for (int k = 0; k < kBlock; k += 2) {
      input.values[k] = bits_as<float>(round_to_bf16(values[k + 1]));
      input.values[k + 1] = bits_as<float>(round_to_bf16(values[k]));
    }
  }

  static INLINE F32 widened(const std::byte* block, int step, int column) {
    const U32 pairs = load<U32>(block + 4 * (step / 2 * kBlock + column));
    return (F32)(step % 2 ? pairs << 16 : pairs & 0xffff0000);
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const U32 (&pairs)[V], const Input* x, int k) {
    UNROLL for (int step = 0; step < 2; ++step) {
      F32 weights[V];
      UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(step ? pairs[v] << 16 : pairs[v] & 0xffff0000);
      multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k + step);
    }
  }

  template <int R, int V>
  static INLINE void add_pair(F32 (&sums)[R][V], const std::byte* pairs, const Input* x, int k) {
    F32 weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(load<U32>(pairs + v * sizeof(U32)) & 0xffff0000);
    multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k);
    asm("" : "+r"(pairs));  // The barrier forces a second load, because AVX2 has no registers to keep the pairs in.
    UNROLL for (int v = 0; v < V; ++v) weights[v] = (F32)(load<U32>(pairs + v * sizeof(U32)) << 16);
    multiply_add(sums, weights, reinterpret_cast<const float*>(x) + k + 1);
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
