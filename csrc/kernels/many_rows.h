// A panel of quantised weights times more rows than one tile holds, as in a prompt or a large tree.
//
// Taking quants and scales out of their bits would be a large share of each tile's work. So a few blocks are unpacked
// once, and all rows pass by them. With AVX-512 that is one block, which stays in registers. Otherwise it is several,
// in the L1 cache, so that a tile's sums stay there too. The sums and their order are those of any other product.

constexpr int kUnpackedColumns = kUnpackedVectors * kLanes;

// Spreads the prefetching of a block over all the passes that tiles make over one.
struct SpreadPrefetcher {
  unsigned pairs_per_pass;
  Prefetcher ahead;

  SpreadPrefetcher(unsigned block_bytes, unsigned num_passes)
      : pairs_per_pass((block_bytes - 1) / (128 * num_passes) + 1),
        ahead{0, block_bytes / (2 * pairs_per_pass * num_passes) + 1} {}

  INLINE void pass() {
    unsigned left = pairs_per_pass;
    do ahead.lines(2);
    while (--left);
  }
};

// Adds `num_blocks` unpacked blocks to a tile's sums. The inputs of successive blocks lie `stride` apart.
template <class F, int R>
INLINE void add_unpacked_tile(int height, float* sums, const typename F::UnpackedRun* runs, int num_blocks,
                              const Int8Input* x, size_t stride, SpreadPrefetcher& prefetcher) {
  if constexpr (R > 1) {
    if (height < R) return add_unpacked_tile<F, R - 1>(height, sums, runs, num_blocks, x, stride, prefetcher);
  }
  NO_UNROLL for (int b = 0; b < num_blocks; ++b, x += stride) {
    UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part, ++runs) {
      // Compilers would otherwise keep sums or inputs in registers, and spill them.
      if (kUnpackedBlocks > 1) asm("" : "+r"(sums), "+r"(x));
      prefetcher.pass();
      F::template add_run<R, kUnpackedVectors>(sums, *runs, part, 0, x, nullptr);
    }
  }
}

template <class F>
void multiply_many_rows(const Panel& panel, const Activations& inputs, float* all_sums) {
  constexpr size_t kBytes = block_bytes(F::kFormat), kLead = kPrefetchBytes + (kUnpackedBlocks - 1) * kBytes;
  constexpr int kGroup = blocks_per_group(F::kFormat), R = kUnpackedRows;
  const int num_tiles = inputs.num_rows / R, num_left = inputs.num_rows % R;
  const size_t stride = inputs.stride;
  SpreadPrefetcher prefetcher(kBytes, kBlock / kUnpackedColumns * larger(num_tiles, 1) * F::kRunsPerBlock);
  NO_UNROLL for (int first = 0; first < panel.num_blocks; first += kUnpackedBlocks) {
    const int num_blocks = kUnpackedBlocks == 1 ? 1 : smaller(kUnpackedBlocks, panel.num_blocks - first);
    prefetcher.ahead.next = reinterpret_cast<uintptr_t>(panel.data) + first * kBytes + kLead;
    NO_UNROLL for (int column = 0; column < kBlock; column += kUnpackedColumns) {
      typename F::UnpackedRun runs[kUnpackedBlocks * F::kRunsPerBlock];
      NO_UNROLL for (int b = 0; b < num_blocks; ++b) {
        const unsigned in_group = unsigned(first + b) % kGroup;
        const std::byte* group = panel.data + (first + b - in_group) * kBytes;
        UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part) {
          runs[b * F::kRunsPerBlock + part].unpack({group, in_group * F::kRunsPerBlock + part}, part, column);
        }
      }
      const Int8Input* x = inputs_at<F>(inputs, first);
      float* sums = all_sums + column;
      NO_UNROLL for (int tile = 0; tile < num_tiles; ++tile, x += R, sums += R * kBlock) {
        add_unpacked_tile<F, R>(R, sums, runs, num_blocks, x, stride, prefetcher);
      }
      if (num_left) add_unpacked_tile<F, R - 1>(num_left, sums, runs, num_blocks, x, stride, prefetcher);
    }
  }
}
