// A panel of quantised weights times more rows than one tile holds, as in a prompt or a large tree.
//
// Taking quants and scales out of their bits would be a large share of each tile's work. So a run is unpacked once, and
// all rows pass by it, reading their inputs in one sweep. With AVX-512 the run stays in registers, and otherwise in the
// L1 cache. The sums and their order are those of any other product.

constexpr int kPrefetchesPerTile = 4;

template <class F, int R>
INLINE void add_unpacked_tile(int height, float* sums, const typename F::UnpackedRun& run, unsigned part,
                              const Int8Input* x) {
  if (height == R) {
    NO_UNROLL for (int column = 0; column < kBlock; column += kUnpackedVectors * kLanes) {
      asm("" : "+r"(x));  // Compilers would otherwise hoist every broadcast input out of this loop, and spill it.
      F::template add_run<R, kUnpackedVectors>(sums, run, part, column, x, nullptr);
    }
  } else if constexpr (R > 1) {
    add_unpacked_tile<F, R - 1>(height, sums, run, part, x);
  }
}

template <class F>
void multiply_many_rows(const Panel& panel, const Activations& inputs, float* all_sums) {
  constexpr size_t kBytes = block_bytes(F::kFormat);
  constexpr unsigned kGroup = blocks_per_group(F::kFormat), R = kUnpackedRows;
  const unsigned num_rows = inputs.num_rows, num_blocks = panel.num_blocks;
  const unsigned prefetches_per_block = F::kRunsPerBlock * larger(num_rows / R, 1u) * kPrefetchesPerTile;
  NO_UNROLL for (unsigned b = 0; b < num_blocks; ++b) {
    const std::byte* group = panel.data + (b - b % kGroup) * kBytes;
    Prefetcher ahead{reinterpret_cast<uintptr_t>(panel.data) + b * kBytes + kPrefetchBytes,
                     unsigned(kBytes) / prefetches_per_block + 1};
    UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part) {
      const typename F::UnpackedRun run({group, b % kGroup * F::kRunsPerBlock + part}, part);
      const auto* x = static_cast<const Int8Input*>(inputs.data) + b * num_rows;
      float* sums = all_sums;
      NO_UNROLL for (unsigned tile = 0; tile < num_rows / R; ++tile, x += R, sums += R * kBlock) {
        ahead.lines(kPrefetchesPerTile);
        add_unpacked_tile<F, R>(R, sums, run, part, x);
      }
      add_unpacked_tile<F, R - 1>(num_rows % R, sums, run, part, x);
    }
  }
}
