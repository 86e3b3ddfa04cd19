// A panel of weights times any number of rows.
//
// Decoding is bound by memory, so the aim is to read each weight once, without a pause, and to hide the arithmetic
// of all rows behind that read. A tile keeps the sums of a few rows in registers. More rows take more tiles, which
// reread a short part of the panel (a k-block) from the L1 cache. Tiling decides only which outputs are computed
// together; block_products.h fixes the order in which each is summed.

constexpr size_t kKBlockBytes = kLanes == 16 ? 16384 : 8192;  // Wide vectors finish a k-block sooner.

constexpr int tile_vectors(int num_rows) {
  int vectors = kBlockVectors;
  while (vectors * num_rows > kSumRegisters) vectors /= 2;
  return vectors;
}

template <class F, int R>
__attribute__((noinline)) void add_tile(const KBlock<F>& k_block, int row, Prefetcher& prefetcher) {
  constexpr int V = tile_vectors(R);
  constexpr size_t kBytes = block_bytes(F::kFormat);
  const auto [weights, num_blocks, inputs, num_rows, all_sums, stride] = k_block;
  float* sums = all_sums + row * kBlock;
  Prefetcher ahead = prefetcher;
  NO_UNROLL for (int column = 0; column < kBlock; column += V * kLanes) {
    if constexpr (is_quantized(F::kFormat)) {
      for (int b = 0; b < num_blocks; b += blocks_per_group(F::kFormat)) {
        F::template add_group<R, V>(sums, weights + b * kBytes, column, inputs + b * stride + row, stride, ahead);
      }
    } else {
      F32 tile[R][V];
      load_tile(tile, sums + column);
      for (int b = 0; b < num_blocks; ++b) {
        F::add_block(tile, weights + b * kBytes, column, inputs + b * stride + row, ahead);
      }
      store_tile(tile, sums + column);
    }
  }
  prefetcher = ahead;
}

template <class F, int R = is_quantized(F::kFormat) ? kPackedRows : kTileRows>
INLINE void add_tile_of(int height, const KBlock<F>& k_block, int row, Prefetcher& ahead) {
  if (height == R) return add_tile<F, R>(k_block, row, ahead);
  if constexpr (R > 1) add_tile_of<F, R - 1>(height, k_block, row, ahead);
}

// Splits rows into tiles of nearly equal height, because 13 rows run better as 7 + 6 than as 12 + 1.
struct Tiling {
  // The tallest tiles fill every register and run slower per row, so they pay only where they make a single pass.
  static constexpr int kSplitRows = kTileRows < 10 ? kTileRows : 10;
  int num_tiles, height, num_taller;
  unsigned prefetch_stride;

  explicit Tiling(int num_rows)
      : num_tiles(num_rows <= kTileRows ? 1 : (num_rows + kSplitRows - 1) / kSplitRows),
        height(num_rows / num_tiles),
        num_taller(num_rows % num_tiles) {
    const int num_passes = num_tiles * kBlockVectors / tile_vectors(height);
    prefetch_stride = (64 + num_passes - 1) / num_passes;
  }

  // While it works, it prefetches as many bytes at `upcoming` as the k-block holds.
  template <class F>
  INLINE void add(const KBlock<F>& k_block, uintptr_t upcoming) const {
    if constexpr (kCanWiden<F>) {
      if (k_block.num_rows >= kLeastWidenedRows) return add_widened(k_block, upcoming);
    }
    Prefetcher ahead{upcoming, prefetch_stride};
    for (int tile = 0, row = 0; tile < num_tiles; ++tile) {
      const int rows = height + (tile < num_taller);
      add_tile_of(rows, k_block, row, ahead);
      row += rows;
    }
  }
};

template <class F>
void multiply_panel(const Panel& panel, const Activations& inputs, float* sums) {
  constexpr size_t kBytes = block_bytes(F::kFormat);
  constexpr int kGroup = blocks_per_group(F::kFormat), kKBlockSize = kKBlockBytes / kBytes / kGroup * kGroup;
  static_assert(kKBlockSize > 0);
  if constexpr (is_quantized(F::kFormat)) {
    if (inputs.num_rows > kPackedRows) return multiply_many_rows<F>(panel, inputs, sums);
  }
  const Tiling tiling(inputs.num_rows);
  const bool one_pass = tiling.prefetch_stride == 64;
  const int step = one_pass ? panel.num_blocks : kKBlockSize;
  const size_t lead = one_pass ? kPrefetchBytes : kPrefetchBytes + kKBlockBytes;
  for (int b = 0; b < panel.num_blocks; b += step) {
    const std::byte* weights = panel.data + b * kBytes;
    const int num_blocks = smaller(step, panel.num_blocks - b);
    const KBlock<F> k_block{weights, num_blocks, inputs_at<F>(inputs, b), inputs.num_rows, sums, inputs.stride};
    tiling.add(k_block, reinterpret_cast<uintptr_t>(weights) + lead);
  }
}

void multiply(const Panel& panel, const Activations& inputs, float* sums) {
  with_format(panel.format, [&]<class F>(F) { multiply_panel<F>(panel, inputs, sums); });
}

void quantize_activations(const float* values, int first_block, int num_blocks, const Activations& inputs, int row) {
  with_format(inputs.format, [&]<class F>(F) {
    for (int b = 0; b < num_blocks; ++b)
      F::store_input(values + b * kBlock, inputs_at<F>(inputs, first_block + b)[row]);
  });
}

void gather_activations(const Activations& from, const int* rows, int num_blocks, const Activations& to) {
  with_format(from.format, [&]<class F>(F) {
    for (int b = 0; b < num_blocks; ++b) {
      for (int row = 0; row < to.num_rows; ++row) inputs_at<F>(to, b)[row] = inputs_at<F>(from, b)[rows[row]];
    }
  });
}
