// A panel of quantised weights times more rows than one tile holds, as in a prompt or a large tree.
//
// With AVX2, taking quants and scales out of their bits is a large share of a tile's work. So each k-block is unpacked
// once into the L1 cache, and all tiles read that copy. The sums and their order are those of any other product.

constexpr int kUnpackedBlocks = 8, kUnpackedTileRows = 3;
constexpr int kPrefetchesPerBlock = 10;

// Quants of a whole byte gain nothing, as their products take far longer than unpacking them.
constexpr bool pays_to_unpack(Format format) {
  return kHasNarrowSums && is_quantized(format) && layout_of(format).zero != 128;
}

template <class F>
struct UnpackedKBlock {
  typename F::UnpackedRun runs[kUnpackedBlocks][F::kRunsPerBlock];
  int num_blocks;

  INLINE void unpack(const Panel& panel, int first_block) {
    constexpr int kGroup = blocks_per_group(F::kFormat);
    static_assert(kUnpackedBlocks % kGroup == 0);
    num_blocks = smaller(kUnpackedBlocks, panel.num_blocks - first_block);
    for (int b = 0; b < num_blocks; ++b) {
      const std::byte* group = panel.data + (first_block + b - b % kGroup) * block_bytes(F::kFormat);
      UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part) {
        F::unpack_run({group, b % kGroup * F::kRunsPerBlock + part}, part, runs[b][part]);
      }
    }
  }

  // Adds a tile of `height` rows. The inputs of successive blocks lie `stride` apart.
  template <int R = kUnpackedTileRows>
  __attribute__((noinline)) void add_tile(int height, const Int8Input* x, int stride, float* sums,
                                          Prefetcher& prefetcher) const {
    if constexpr (R > 1) {
      if (height < R) return add_tile<R - 1>(height, x, stride, sums, prefetcher);
    }
    Prefetcher ahead = prefetcher;
    NO_UNROLL for (int b = 0; b < num_blocks; ++b, x += stride) {
      ahead.lines(kPrefetchesPerBlock);
      UNROLL for (unsigned part = 0; part < F::kRunsPerBlock; ++part) {
        F::template add_run<R, kBlockVectors>(sums, runs[b][part], part, 0, x, nullptr);
      }
    }
    prefetcher = ahead;
  }
};

template <class F>
void multiply_many_rows(const Panel& panel, const Activations& inputs, float* sums) {
  constexpr size_t kBytes = block_bytes(F::kFormat);
  const int num_rows = inputs.num_rows, num_tiles = (num_rows + kUnpackedTileRows - 1) / kUnpackedTileRows;
  UnpackedKBlock<F> k_block;
  for (int first = 0; first < panel.num_blocks; first += kUnpackedBlocks) {
    k_block.unpack(panel, first);
    // Between them, the tiles prefetch the next k-block.
    const uintptr_t upcoming = reinterpret_cast<uintptr_t>(panel.data) + (first + k_block.num_blocks) * kBytes;
    Prefetcher ahead{upcoming, unsigned(kBytes / kPrefetchesPerBlock / num_tiles + 1)};
    const auto* x = static_cast<const Int8Input*>(inputs.data) + first * num_rows;
    for (int row = 0; row < num_rows; row += kUnpackedTileRows) {
      k_block.add_tile(num_rows - row, x + row, num_rows, sums + row * kBlock, ahead);
    }
  }
}
