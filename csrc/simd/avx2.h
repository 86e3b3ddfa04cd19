// AVX2 with FMA and F16C: Haswell, Zen and later.
constexpr int kLanes = 8, kSumRegisters = 10, kTileRows = 5, kByteOffset = 0;
constexpr int kPackedRows = 5, kUnpackedRows = 2, kUnpackedVectors = 4;
constexpr bool kHasNarrowSums = true;
#include "avx2_common.h"

INLINE I32 add_shorts(__m256i pairs) { return (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// vpmaddubsw saturates at 16 bits, which 255 * 127 * 2 would pass. Moving the weight's sign to x halves the range.
INLINE I32 dot_bytes(I32 sum, U32 w, U32 x) {
  const __m256i weights = (__m256i)(w ^ 0x80808080u);
  return sum + add_shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8((__m256i)x, weights)));
}

INLINE I32 dot_small(I32 sum, U32 w, U32 x) { return sum + add_shorts(_mm256_maddubs_epi16((__m256i)w, (__m256i)x)); }

// A whole block fits 16-bit sums: 15 * 127 * 2 * 8 < 2^15.
INLINE I32 dot_nibbles(I32 sum, U32 w, U32 x) {
  return (I32)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}
INLINE I32 nibble_total(I32 sum) { return add_shorts((__m256i)sum); }
