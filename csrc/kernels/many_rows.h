// A panel of quantised weights times more rows than one tile holds, as in a prompt or a large tree.
//
// Taking quants and scales out of their bits would be a large share of each tile's work. So a few blocks are unpacked
// once, and all rows pass by them. With AVX-512 that is one block, which stays in registers. Otherwise it is several,
// in the L1 cache, so that a tile's sums stay there too. The sums and their order are those of any other product.

constexpr int kUnpackedColumns = kUnpackedVectors * kLanes;

// Adds `num_blocks` unpacked blocks to a tile's sums. The inputs of successive blocks lie `stride` apart.
template <class F, int R>
INLINE void add_unpacked_tile(int height, float* sums, const typename F::UnpackedRun* runs, int num_blocks,
                              const Int8Input* x, size_t stride, Prefetcher& ahead, unsigned num_prefetches) {
  if constexpr (R > 1) {
    if (height < R)
      return add_unpacked_tile<F, R - 1>(height, sums, runs, num_blocks, x, stride, ahead, num_prefetches);
  }
  NO_UNROLL for (int b = 0; b < num_blocks; ++b, x += stride) {
    UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part, ++runs) {
      // Compilers would otherwise keep sums or inputs in registers, and spill them.
      if (kUnpackedBlocks > 1) asm("" : "+r"(sums), "+r"(x));
      unsigned left = num_prefetches;
      do ahead.lines(2);
      while (left -= 2);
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
  // A block's prefetches are spread over all the passes that tiles make over one, with an even number in each.
  const unsigned num_passes = kBlock / kUnpackedColumns * larger(num_tiles, 1) * F::kRunsPerBlock;
  const unsigned num_prefetches = 2 * (unsigned(kBytes - 1) / (128 * num_passes) + 1);
  const unsigned prefetch_stride = unsigned(kBytes) / (num_passes * num_prefetches) + 1;
  NO_UNROLL for (int first = 0; first < panel.num_blocks; first += kUnpackedBlocks) {
    const int num_blocks = kUnpackedBlocks == 1 ? 1 : smaller(kUnpackedBlocks, panel.num_blocks - first);
    Prefetcher ahead{reinterpret_cast<uintptr_t>(panel.data) + first * kBytes + kLead, prefetch_stride};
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
        add_unpacked_tile<F, R>(R, sums, runs, num_blocks, x, stride, ahead, num_prefetches);
      }
      if (num_left) add_unpacked_tile<F, R - 1>(num_left, sums, runs, num_blocks, x, stride, ahead, num_prefetches);
    }
  }
}
