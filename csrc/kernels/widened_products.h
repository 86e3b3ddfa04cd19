// A k-block of 16-bit weights times many rows, as in a prompt's products and its attention.
//
// Widening weights takes the units that multiply them. So two blocks at a time are widened once into the L1 cache, and
// all rows pass by that copy, in tiles that fill the registers. The sums and their order are those of any other
// product.

constexpr int kWidenedBlocks = 2, kWidenedVectors = kLanes == 4 ? 4 : 2, kWidenedRows = kLanes == 16 ? 12 : 6;
constexpr int kLeastWidenedRows = 2 * kWidenedRows;  // Fewer rows do not repay the copy.

// Where bf16 is multiplied as it is, its inputs are not floats either.
template <class F>
constexpr bool kCanWiden = float_bytes(F::kFormat) == 2 && sizeof(typename F::Input) == sizeof(float) * kBlock;

// Rows are split evenly, so a tile is at least two thirds full. The inputs of successive blocks lie `stride` floats
// apart.
template <int R = kWidenedRows>
INLINE void add_widened_tile(int height, const float* weights, int num_blocks, const float* inputs, int stride,
                             float* sums, Prefetcher& ahead) {
  if constexpr (R > kWidenedRows * 2 / 3) {
    if (height < R) return add_widened_tile<R - 1>(height, weights, num_blocks, inputs, stride, sums, ahead);
  }
  constexpr int V = kWidenedVectors, kUnrolled = 4;
  NO_UNROLL for (int column = 0; column < kBlock; column += V * kLanes) {
    F32 tile[R][V];
    load_tile(tile, sums + column);
    const float* w = weights + column;
    NO_UNROLL for (int b = 0; b < num_blocks; ++b) {
      const float *x = inputs + b * stride, *end = x + kBlock;
      NO_UNROLL for (; x != end; x += kUnrolled, w += kUnrolled * kBlock) {
        ahead.lines(kUnrolled / 2);
        UNROLL for (int k = 0; k < kUnrolled; ++k) {
          F32 vectors[V];
          UNROLL for (int v = 0; v < V; ++v) vectors[v] = load<F32>(w + k * kBlock + v * kLanes);
          multiply_add(tile, vectors, x + k);
        }
      }
    }
    store_tile(tile, sums + column);
  }
}

__attribute__((noinline)) void add_widened_rows(const float* weights, int num_blocks, const float* inputs, int num_rows,
                                                int stride, float* sums, uintptr_t upcoming) {
  const int num_tiles = (num_rows + kWidenedRows - 1) / kWidenedRows;
  const int num_passes = num_tiles * kBlockVectors / kWidenedVectors;
  Prefetcher ahead{upcoming, unsigned(kWordBytes + num_passes - 1) / num_passes};
  for (int tile = 0, row = 0; tile < num_tiles; ++tile) {
    const int rows = num_rows / num_tiles + (tile < num_rows % num_tiles), at = row * kBlock;
    add_widened_tile(rows, weights, num_blocks, inputs + at, stride * kBlock, sums + at, ahead);
    row += rows;
  }
}

// While it works, it prefetches as many bytes at `upcoming` as the k-block holds.
template <class F>
void add_widened(const KBlock<F>& k_block, uintptr_t upcoming) {
  constexpr size_t kBytes = block_bytes(F::kFormat);
  const auto [weights, num_blocks, inputs, num_rows, sums, stride] = k_block;
  alignas(64) float widened[kWidenedBlocks * kBlock * kBlock];
  for (int first = 0; first < num_blocks; first += kWidenedBlocks) {
    const int count = smaller(kWidenedBlocks, num_blocks - first);
    NO_UNROLL for (int at = 0; at < count * kBlock * kBlock; at += 2 * kBlock) {  // A step takes two inputs at a time.
      const std::byte* pair = weights + first * kBytes + 2 * at;
      UNROLL for (int i = 0; i < 2 * kBlock; i += kLanes)
          store(widened + at + i, F::widened(pair, i / kBlock, i % kBlock));
    }
    add_widened_rows(widened, count, inputs[first * stride].values, num_rows, stride, sums, upcoming + first * kBytes);
  }
}
