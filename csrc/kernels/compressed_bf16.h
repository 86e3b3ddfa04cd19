// bf16 weights in about 12 bits, without loss. A call of few rows waits for memory, so it gains what the weights
// shrink.
//
// A weight's high byte is its sign and the top seven bits of its exponent. In most blocks, those seven bits stay within
// eight values above some base. Such a block keeps each low byte, and a 4-bit code for the high one. Any other block
// stays as it is, so all weights can be stored, and the products are those of the plain panel.
//
// A compressed panel lies in memory as
//   bases   a byte for each block, or kPlainBlock, padded to a cache line
//   blocks  for every four inputs: the low bytes of the first pair, those of the second pair, and the codes of both
// The order of the outputs within those depends on the vector width, so only the kernels that wrote it can read it.

constexpr uint8_t kPlainBlock = 255;
constexpr int kMaxBase = 127 - 7;
constexpr size_t kPlainBytes = block_bytes(Format::bf16), kCompressedBytes = kPlainBytes * 3 / 4;
constexpr size_t kPlaneBytes = 2 * kBlock;  // A plane has a byte for each output and each of two inputs.

// The tables give the high byte for each base and code.
struct HighBytes {
  LookupBytes by_base[kMaxBase + 1];
};
constexpr HighBytes kHighBytes = [] {
  HighBytes table{};
  for (int base = 0; base <= kMaxBase; ++base) {
    for (int code = 0; code < 16; ++code) table.by_base[base].values[code] = (base + code % 8) | code / 8 << 7;
  }
  return table;
}();

INLINE uint8_t base_of(const std::byte* block) {
  uint16_t least = 0x7fff, most = 0;
  for (size_t at = 0; at < kPlainBytes; at += 2) {
    const uint16_t size = load<uint16_t>(block + at) & 0x7fff;
    least = smaller(least, size);
    most = larger(most, size);
  }
  return (most >> 8) - (least >> 8) > 7 ? kPlainBlock : smaller(least >> 8, kMaxBase);
}

// Splits two vectors of weights into their low and their high bytes. Five zips of 32 bytes restore their order, so four
// undo the one that `expand_pair` makes.
INLINE void unzip_bytes(U32& first, U32& second) { UNROLL for (int i = 0; i < 4; ++i) zip_bytes(first, second); }

INLINE void compress_block(const std::byte* block, uint8_t base, std::byte* result) {
  for (int k = 0; k < kBlock; k += 4, block += 2 * kWordBytes, result += 3 * kPlaneBytes) {
    for (size_t at = 0; at < kPlaneBytes; at += sizeof(U32)) {
      U32 codes = {};
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        const std::byte* weights = block + pair * kWordBytes + 2 * at;
        U32 low = load<U32>(weights), high = load<U32>(weights + sizeof(U32));
        unzip_bytes(low, high);
        store(result + pair * kPlaneBytes + at, low);
        codes |= (((high & 0x7f7f7f7f) - base * 0x01010101u) | (high & 0x80808080) >> 4) << 4 * pair;
      }
      store(result + 2 * kPlaneBytes + at, codes);
    }
  }
}

size_t pack_compressed(const StoredRows& rows, const Panel& panel) {
  std::byte* next = panel.data + compressed_header_bytes(panel.num_blocks);
  for (int b = 0; b < panel.num_blocks; ++b) {
    alignas(64) std::byte block[kPlainBytes];
    pack_as_stored(rows, b, block);
    const uint8_t base = base_of(block);
    store(panel.data + b, base);
    if (base == kPlainBlock) __builtin_memcpy(next, block, kPlainBytes);
    else compress_block(block, base, next);
    next += base == kPlainBlock ? kPlainBytes : kCompressedBytes;
  }
  return next - panel.data;
}

// Reads a compressed panel's blocks in their order.
struct BlockReader {
  const std::byte *base_at, *block;

  explicit BlockReader(const Panel& panel)
      : base_at(panel.data), block(panel.data + compressed_header_bytes(panel.num_blocks)) {}

  INLINE bool is_plain() const { return uint8_t(*base_at) == kPlainBlock; }
  INLINE void advance() {
    block += is_plain() ? kPlainBytes : kCompressedBytes;
    ++base_at;
  }

  // Restores inputs k and k + 1 of a compressed block, for two vectors of outputs from `column` on.
  INLINE void expand_pair(const uint8_t* high_bytes, unsigned k, int column, U32 (&pairs)[2]) const {
    const std::byte* planes = block + k / 4 * 3 * kPlaneBytes + 2 * column;
    const U32 codes = load<U32>(planes + 2 * kPlaneBytes) >> (k % 4 * 2) & 0x0f0f0f0f;
    pairs[0] = load<U32>(planes + k % 4 / 2 * kPlaneBytes);
    pairs[1] = look_up(high_bytes, codes);
    zip_bytes(pairs[0], pairs[1]);
  }
  INLINE LookupBytes high_bytes() const { return kHighBytes.by_base[uint8_t(*base_at)]; }

  // Writes the block as a plain panel has it.
  INLINE void expand(std::byte* result) const {
    if (is_plain()) return void(__builtin_memcpy(result, block, kPlainBytes));
    const LookupBytes table = high_bytes();
    UNROLL for (int k = 0; k < kBlock; k += 2) {
      UNROLL for (int column = 0; column < kBlock; column += 2 * kLanes) {
        U32 pairs[2];
        expand_pair(table.values, k, column, pairs);
        UNROLL for (int v = 0; v < 2; ++v) store(result + 2 * k * kBlock + 4 * (column + v * kLanes), pairs[v]);
      }
    }
  }
};

// One tile takes all rows, and restores the weights in its registers.
template <int R = kSumRegisters / 2>
void add_compressed_tile(const Panel& panel, const Activations& inputs, float* sums) {
  if constexpr (R > 1) {
    if (inputs.num_rows < R) return add_compressed_tile<R - 1>(panel, inputs, sums);
  }
  NO_UNROLL for (int column = 0; column < kBlock; column += 2 * kLanes) {
    F32 tile[R][2];
    load_tile(tile, sums + column);
    const auto* x = inputs_at<Bf16Format>(inputs, 0);
    BlockReader reader(panel);
    Prefetcher ahead{reinterpret_cast<uintptr_t>(reader.block) + kPrefetchBytes, 64};
    for (int b = 0; b < panel.num_blocks; ++b, x += inputs.stride, reader.advance()) {
      if (reader.is_plain()) {
        Bf16Format::add_block(tile, reader.block, column, x, ahead);
        continue;
      }
      const LookupBytes table = reader.high_bytes();
      NO_UNROLL for (unsigned quad = 0; quad < kBlock / 4; ++quad) {
        ahead.lines(3);
        UNROLL for (unsigned pair = 0; pair < 2; ++pair) {
          U32 pairs[2];
          reader.expand_pair(table.values, 4 * quad + 2 * pair, column, pairs);
          Bf16Format::add_pair(tile, pairs, x, 4 * quad + 2 * pair);
        }
      }
    }
    store_tile(tile, sums + column);
  }
}

// More rows than that share a plain copy of a few blocks at a time.
void multiply_compressed(const Panel& panel, const Activations& inputs, float* sums) {
  if (inputs.num_rows <= kSumRegisters / 2) return add_compressed_tile(panel, inputs, sums);
  constexpr int kCopiedBlocks = 4;
  alignas(64) std::byte plain[kCopiedBlocks * kPlainBytes];
  const Tiling tiling(inputs.num_rows);
  BlockReader reader(panel);
  for (int first = 0; first < panel.num_blocks; first += kCopiedBlocks) {
    const int count = smaller(kCopiedBlocks, panel.num_blocks - first);
    for (int b = 0; b < count; ++b, reader.advance()) reader.expand(plain + b * kPlainBytes);
    const KBlock<Bf16Format> k_block{plain,           count, inputs_at<Bf16Format>(inputs, first),
                                     inputs.num_rows, sums,  inputs.stride};
    tiling.add(k_block, reinterpret_cast<uintptr_t>(reader.block));
  }
}

void unpack_compressed(const Panel& panel, int output, float* weights) {
  alignas(64) std::byte plain[kPlainBytes];
  BlockReader reader(panel);
  for (int b = 0; b < panel.num_blocks; ++b, reader.advance()) {
    reader.expand(plain);
    unpack({Format::bf16, plain, 1}, output, weights + b * kBlock);
  }
}
