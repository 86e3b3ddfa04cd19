// The products of quantised weights and 8-bit inputs. block_products.h states the order in which they are summed.

// Returns the kBits bits that start at bit `shift` of each byte, moved to start at bit kLowest.
template <int kBits, int kLowest>
INLINE U32 quad_in_word(U32 word, unsigned shift) {
  constexpr unsigned kMask = 0x01010101u * ((1 << kBits) - 1) << kLowest;
  if (!__builtin_constant_p(shift)) return word >> shift << kLowest & kMask;  // Two shifts cost less than a branch.
  return (shift < kLowest ? word << (kLowest - shift) : word >> (shift - kLowest)) & kMask;
}

// Returns four values of kBits bits in each lane, one to a byte, where they start at bit kLowest.
template <int kBits, int kLowest = 0>
INLINE U32 quad_in_plane(const std::byte* plane, unsigned quad, int column) {
  constexpr unsigned kQuadsPerWord = 8 / kBits;
  const U32 word = load<U32>(plane + quad / kQuadsPerWord * kWordBytes + 4 * column);
  return quad_in_word<kBits, kLowest>(word, quad % kQuadsPerWord * kBits);
}

// Returns the quant that each index of a format's table stands for.
template <Format F>
INLINE U32 quants_for(U32 indices) {
  // Where ready_bytes flips the top bits, flipping them in the table and again here lets the compiler drop both.
  constexpr uint32_t kFlip = layout_of(F).zero == 128 ? 128 - kByteOffset : 0;
  static constexpr LookupBytes kQuants = [] {
    LookupBytes quants{};
    for (int i = 0; i < 16; ++i) quants.values[i] = (layout_of(F).table.values[i] + layout_of(F).zero) ^ kFlip;
    return quants;
  }();
  return look_up(kQuants.values, indices) ^ kFlip * 0x01010101u;
}

// Returns quants of kBits bits in the form that their dot product takes.
template <int kBits>
INLINE auto ready_quad(U32 quants) {
  if constexpr (kBits == 8) return ready_bytes(quants);
  else return quants;
}

// In this struct, `run` is an index from the start of a group.
template <Format F>
struct QuantizedFormat {
  static constexpr Format kFormat = F;
  static constexpr QuantLayout kLayout = layout_of(F);
  static constexpr int kLowBits = kLayout.low_bits, kHighBits = kLayout.high_bits;
  static constexpr bool kHasTable = kLayout.table.size > 0;
  static constexpr int kBits =
      kHasTable ? __builtin_ctz(2 * kLayout.zero) : kLowBits + kHighBits;  // A quant fits these.
  static constexpr unsigned kRunsPerBlock = kLayout.runs_per_block;
  static constexpr unsigned kRunsPerGroup = kRunsPerBlock * kLayout.blocks_per_group;
  static constexpr unsigned kQuadsPerRun = kBlock / 4 / kRunsPerBlock;
  static constexpr bool kHasMinimum = kLayout.num_terms == 2;
  enum Term { kScale, kMinimum };
  using Input = Int8Input;
  using Quad = decltype(ready_quad<kBits>(U32{}));

  static INLINE void store_input(const float* values, Input& input) { quantize_to_int8(values, input); }

  static INLINE U32 quants(const std::byte* planes, unsigned quad, int column) {
    U32 result = quad_in_plane<kLowBits>(planes, quad, column);
    if constexpr (kLayout.multipliers == kInSigns) {
      const U32 lane = load<U32>(planes + kLowBits * kWordBytes + 4 * column);
      result |= quad_in_word<1, kLowBits>(lane ^ (lane << 4 | lane >> 28), sign_bit_of(quad));
    } else if constexpr (kHighBits > 0) {
      result |= quad_in_plane<kHighBits, kLowBits>(planes + kLowBits * kWordBytes, quad, column);
    }
    if constexpr (kHasTable) result = quants_for<F>(result);
    return result;
  }

  static INLINE F32 multiplier(Term which, const std::byte* group, unsigned run, int column) {
    if constexpr (kLayout.multipliers == kInBytes) {
      return to_float(load_bytes(group + multipliers_at(kLayout) + (which * kRunsPerGroup + run) * kBlock + column));
    } else {
      const I32 nibbles =
          kLayout.multipliers == kInNibbles
              ? load_bytes(group + multipliers_at(kLayout) + run / 2 * kBlock + column) >> int(run % 2 * 4)
              : load<I32>(group + quants_at(kLayout, run) + kLowBits * kWordBytes + 4 * column);
      return fma(to_float(nibbles & 15), splat(2.f / kLayout.divisor), splat(1.f / kLayout.divisor));
    }
  }

  // Returns a run's scale or minimum. The product is exact, because 11 bits times 8 bits fit a float.
  static INLINE F32 term(Term which, const std::byte* group, unsigned run, int column) {
    const std::byte* factors = group + 2 * (which * kBlock + column);
    const F32 factor = kLayout.has_bf16_factors ? load_bf16(factors) : load_half(factors);
    if (num_multipliers(kLayout) == 0) return factor;
    return factor * multiplier(which, group, run, column);
  }

  // Returns the weights that input k of a group has for a vector of outputs, as real numbers.
  static INLINE F32 weights(const std::byte* group, unsigned k, int column) {
    const unsigned run = k * kRunsPerBlock / kBlock;
    const U32 quad = quants(group + quants_at(kLayout, k / kBlock), k % kBlock / 4, column);
    const F32 scaled = to_float((I32)(quad >> 8 * (k % 4) & 255) - kLayout.zero) * term(kScale, group, run, column);
    return kHasMinimum ? scaled + term(kMinimum, group, run, column) : scaled;
  }

  // The products take the quants as unsigned, so a run's sum starts from -centre times the sum of its inputs. The
  // centre is the format's zero, except that 16-bit sums need 5-bit quants centred even where the zero is 0. Such sums
  // may wrap on the way, but end within 256 * 127. Larger quants than 6 bits go straight into 32-bit sums.
  static constexpr int kCentre = kBits == 8 ? kByteOffset : kBits == 5 && kHasNarrowSums ? 16 : kLayout.zero;
  static_assert(!kHasNarrowSums || kBits > 6 || ((1 << kBits) - kCentre) * kQuadsPerRun <= 128,
                "a run does not fit 16-bit sums");

  static INLINE I32 first_sum(const Input& x, unsigned part) {
    if constexpr (kCentre == 0) {
      return I32{};
    } else if constexpr (kBits == 8) {
      return (I32)splat_bits(x.whole_times_128);
    } else {
      constexpr int kStored = kRunsPerBlock == 2 ? 32 : 16;
      const U32 stored = splat_bits(kRunsPerBlock == 2 ? x.halves_times_32[part] : x.whole_times_16);
      if constexpr (kBits == 7) {
        return small_total((I32)stored) * (kCentre / kStored);
      } else {
        constexpr int kShift = __builtin_ctz(kStored / kCentre);
        static_assert(kCentre << kShift == kStored, "the inputs have no term for this zero");
        return kHasNarrowSums ? (I32)((I16)stored >> kShift) : (I32)stored >> kShift;
      }
    }
  }

  // Returns the sum of (quant - zero) * input over a run. It is below 2^24, so the float is exact.
  static INLINE F32 run_total(I32 sum, const Input& x, unsigned part) {
    if (kBits > 6) return to_float(sum);
    return to_float(kCentre == kLayout.zero ? small_total(sum) : small_total(sum) - small_total(first_sum(x, part)));
  }

  // AVX2 has so little time to spare for a loop's counter that its runs are unrolled whole.
  static constexpr unsigned kQuadsPerWord = 8 / kLowBits;
  static constexpr bool kUnrollsRuns = kHasNarrowSums && kBits < 8;

  static INLINE I32 dot(I32 sum, const Quad& w, U32 x) {
    if constexpr (kBits == 8) return dot_bytes(sum, w, x);
    else if constexpr (kBits == 7 && kHasNarrowSums) return sum + small_total(dot_small(I32{}, w, x));
    else return dot_small(sum, w, x);
  }

  // A tile reads a run either as it lies in the matrix, or from a copy that was unpacked once for many tiles.
  // Quads are counted from the start of the run's block.
  struct PackedRun {
    static constexpr bool kIsUnpacked = false;
    const std::byte* group;
    unsigned run;

    INLINE Quad quad(unsigned index, int column) const {
      return ready_quad<kBits>(quants(group + quants_at(kLayout, run / kRunsPerBlock), index, column));
    }
    INLINE F32 factor(Term which, int column) const { return term(which, group, run, column); }
  };

  // An unpacked run has only the outputs of one tile, and counts its columns from the first of them.
  struct UnpackedRun {
    static constexpr bool kIsUnpacked = true;
    Quad quads[kQuadsPerRun][kUnpackedVectors];
    F32 factors[kLayout.num_terms][kUnpackedVectors];

    INLINE void unpack(const PackedRun& from, unsigned part, int column) {
      UNROLL for (int v = 0; v < kUnpackedVectors; ++v, column += kLanes) {
        UNROLL for (unsigned i = 0; i < kQuadsPerRun; ++i) quads[i][v] = from.quad(part * kQuadsPerRun + i, column);
        UNROLL for (int i = 0; i < kLayout.num_terms; ++i) factors[i][v] = from.factor(Term(i), column);
      }
    }
    INLINE Quad quad(unsigned index, int column) const { return quads[index % kQuadsPerRun][column / kLanes]; }
    INLINE F32 factor(Term which, int column) const { return factors[which][column / kLanes]; }
  };

  // Adds one quad of inputs to the rows from `first_row` on.
  template <int R, int V, class Run>
  static INLINE void add_quad(I32 (&sums)[R][V], int first_row, const Run& run, unsigned quad, int column,
                              const Input* x) {
    Quad weights[V];
    UNROLL for (int v = 0; v < V; ++v) {
      weights[v] = run.quad(quad, column + v * kLanes);
      if constexpr (kBits < 8) keep_in_register(weights[v]);
    }
    UNROLL for (int r = first_row; r < R; ++r) {
      const U32 input = splat_bits(load<uint32_t>(x[r].values + size_t(4) * quad));
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = dot(sums[r][v], weights[v], input);
        keep_in_register(sums[r][v]);
      }
    }
  }

  // Adds the quads `quad` and `quad + 1`. With matrix instructions, rows go in pairs.
  template <int R, int V, class Run>
  static INLINE void add_two_quads(I32 (&sums)[R][V], const Run& run, unsigned quad, int column, const Input* x) {
    int num_paired = 0;
#ifdef SPECRACE_BYTE_MATRICES
    UNROLL for (; num_paired + 1 < R; num_paired += 2) {
      const int r = num_paired;
      UNROLL for (int v = 0; v < V; ++v) {
        const U32 first = run.quad(quad, column + v * kLanes), second = run.quad(quad + 1, column + v * kLanes);
        dot_two_rows(sums[r][v], sums[r + 1][v], first, second, x[r].values + size_t(4) * quad,
                     x[r + 1].values + size_t(4) * quad);
      }
    }
#endif
    add_quad(sums, num_paired, run, quad, column, x);
    add_quad(sums, num_paired, run, quad + 1, column, x);
  }

  // Turns the sums of paired rows into the form that `dot_two_rows` works on, or back.
  template <int R, int V>
  static INLINE void interleave_rows([[maybe_unused]] I32 (&sums)[R][V]) {
#ifdef SPECRACE_BYTE_MATRICES
    UNROLL for (int r = 0; r + 1 < R; r += 2) {
      UNROLL for (int v = 0; v < V; ++v) swap_inner_halves(sums[r][v], sums[r + 1][v]);
    }
#endif
  }

  // The integer sums take the registers, so `sums` ([row][32]) stays in memory. The run is `part` of its block.
  template <int R, int V, class Run>
  static INLINE void add_run(float* sums, const Run& run, unsigned part, int column, const Input* x,
                             Prefetcher* ahead) {
    I32 exact[R][V];
    UNROLL for (int r = 0; r < R; ++r) { UNROLL for (int v = 0; v < V; ++v) exact[r][v] = first_sum(x[r], part); }
    interleave_rows(exact);
    // One row waits for memory, and measures faster with the shorter code. But IQ2 always takes one step, so that the
    // shifts of its signs are constants.
    constexpr bool kIsOneStep =
        Run::kIsUnpacked || (kHasTable && kHighBits > 0) || (kUnrollsRuns ? R > 1 : kRunsPerBlock > 1);
    constexpr unsigned kQuadsPerStep = kIsOneStep ? kQuadsPerRun : kQuadsPerWord < 2 ? 2 : kQuadsPerWord;
    NO_UNROLL for (unsigned step = 0; step < kQuadsPerRun / kQuadsPerStep; ++step) {
      UNROLL for (unsigned i = 0; i < kQuadsPerStep; i += 2) {
        if (ahead && i % kQuadsPerWord == 0) ahead->lines(kQuadsPerWord < 2 ? 4 : 2);
        add_two_quads(exact, run, (part * (kQuadsPerRun / kQuadsPerStep) + step) * kQuadsPerStep + i, column, x);
      }
    }
    interleave_rows(exact);
    if (ahead) ahead->lines(2 * kHighBits / kRunsPerBlock);

    F32 scales[V], minima[V];
    UNROLL for (int v = 0; v < V; ++v) {
      scales[v] = run.factor(kScale, column + v * kLanes);
      if (kHasMinimum) minima[v] = run.factor(kMinimum, column + v * kLanes);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const F32 input_scale = splat(x[r].scale), input_sum = splat(x[r].scaled_sums[kRunsPerBlock - 1 + part]);
      UNROLL for (int v = 0; v < V; ++v) {
        float* at = sums + r * kBlock + column + v * kLanes;
        const F32 sum = fma(run_total(exact[r][v], x[r], part), scales[v] * input_scale, load<F32>(at));
        store(at, kHasMinimum ? fma(minima[v], input_sum, sum) : sum);
      }
    }
  }

  // The inputs of successive blocks lie `stride` apart.
  template <int R, int V>
  static INLINE void add_group(float* sums, const std::byte* group, int column, const Input* x, int stride,
                               Prefetcher& ahead) {
    ahead.lines(quants_at(kLayout, 0) / 64);
    NO_UNROLL for (unsigned run = 0; run < kRunsPerGroup; run += kRunsPerBlock, x += stride) {
      UNROLL for (unsigned part = 0; part < kRunsPerBlock; ++part) {  // Constant parts make constant shifts.
        add_run<R, V>(sums, PackedRun{group, run + part}, part, column, x, &ahead);
      }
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
