// What AVX2 and AVX-VNNI share: everything but the products of bytes.
#include "vector.h"

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F32 load_half(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_half(void* to, F32 values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
INLINE F32 load_bf16(const void* from) { return (F32)((U32)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16); }
INLINE I32 load_bytes(const void* from) { return (I32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }

INLINE U32 look_up(const uint8_t* table, U32 indices) {
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}

INLINE void zip_bytes(U32& a, U32& b) {
  const U32 first = (U32)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
  b = (U32)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
  a = first;
}
