// AVX2 with FMA and F16C: Haswell, Zen and later.
constexpr int kLanes = 8, kSumRegisters = 10, kTileRows = 5, kByteOffset = 0;
constexpr int kPackedRows = 5, kUnpackedRows = 2, kUnpackedVectors = 4, kUnpackedBlocks = 8;
constexpr bool kHasNarrowSums = true;
#include "avx2_common.h"

INLINE I32 add_shorts(__m256i pairs) { return (I32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// vpmaddubsw saturates at 16 bits, which 255 * 127 * 2 would pass. Moving the weight's sign to x halves the range.
struct SignedBytes {
  __m256i values, magnitudes;
};
INLINE SignedBytes ready_bytes(U32 quants) {
  const __m256i values = (__m256i)(quants ^ 0x80808080u);
  return {values, _mm256_abs_epi8(values)};
}
INLINE I32 dot_bytes(I32 sum, const SignedBytes& w, U32 x) {
  return sum + add_shorts(_mm256_maddubs_epi16(w.magnitudes, _mm256_sign_epi8((__m256i)x, w.values)));
}

INLINE I32 dot_small(I32 sum, U32 w, U32 x) {
  return (I32)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}
INLINE I32 small_total(I32 sum) { return add_shorts((__m256i)sum); }
