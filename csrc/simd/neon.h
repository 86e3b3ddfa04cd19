// NEON with the dot-product extension: Apple silicon, Graviton 2, Raspberry Pi 5 and later.
// BFDOT is left out, because it rounds in a way of its own.
constexpr int kLanes = 4, kSumRegisters = 24, kTileRows = 6, kByteOffset = 0;
constexpr int kPackedRows = 3, kUnpackedRows = 4, kUnpackedVectors = 4, kUnpackedBlocks = 8;
constexpr bool kHasNarrowSums = false;
#include "vector.h"

INLINE F32 fma(F32 a, F32 b, F32 c) { return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE F32 load_half(const void* from) { return (F32)vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_half(void* to, F32 values) { store(to, vcvt_f16_f32((float32x4_t)values)); }
INLINE F32 load_bf16(const void* from) { return (F32)vshll_n_u16(load<uint16x4_t>(from), 16); }
INLINE I32 load_bytes(const void* from) {
  return (I32)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

INLINE U32 look_up(const uint8_t* table, U32 indices) { return (U32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

INLINE void zip_bytes(U32& a, U32& b) {
  const U32 first = (U32)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
  b = (U32)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
  a = first;
}

INLINE I32 dot_small(I32 sum, U32 w, U32 x) { return (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x); }
INLINE U32 ready_bytes(U32 quants) { return quants ^ 0x80808080u; }
INLINE I32 dot_bytes(I32 sum, U32 w, U32 x) { return dot_small(sum, w, x); }
INLINE I32 small_total(I32 sum) { return sum; }
