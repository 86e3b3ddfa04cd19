// AVX-512 with VNNI: Cascade Lake, Ice Lake and later.
constexpr int kLanes = 16, kSumRegisters = 24, kTileRows = 12, kByteOffset = 128;
constexpr int kPackedRows = 8, kUnpackedRows = 4, kUnpackedVectors = 2, kUnpackedBlocks = 1;
constexpr bool kHasNarrowSums = false;
#include "vector.h"

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F32 load_half(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
INLINE void store_half(void* to, F32 values) {
  store(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
INLINE F32 load_bf16(const void* from) {
  return (F32)((U32)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
}
INLINE I32 load_bytes(const void* from) { return (I32)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)); }

INLINE U32 look_up(const uint8_t* table, U32 indices) {
  return (U32)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), (__m512i)indices);
}

INLINE void zip_bytes(U32& a, U32& b) {
  const U32 first = (U32)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
  b = (U32)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b);
  a = first;
}

INLINE U32 ready_bytes(U32 quants) { return quants; }
INLINE I32 dot_bytes(I32 sum, U32 w, U32 x) { return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
INLINE I32 dot_small(I32 sum, U32 w, U32 x) { return dot_bytes(sum, w, x); }
INLINE I32 small_total(I32 sum) { return sum; }
