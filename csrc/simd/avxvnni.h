// AVX2 with the 256-bit form of VNNI: Alder Lake, Zen 5 and later.
constexpr int kLanes = 8, kSumRegisters = 12, kTileRows = 6, kByteOffset = 128;
constexpr int kPackedRows = 3, kUnpackedRows = 4, kUnpackedVectors = 2, kUnpackedBlocks = 8;
constexpr bool kHasNarrowSums = false;
#include "avx2_common.h"

INLINE U32 ready_bytes(U32 quants) { return quants; }
INLINE I32 dot_bytes(I32 sum, U32 w, U32 x) {
  return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}
INLINE I32 dot_small(I32 sum, U32 w, U32 x) { return dot_bytes(sum, w, x); }
INLINE I32 small_total(I32 sum) { return sum; }
