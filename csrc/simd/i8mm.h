// NEON with 8-bit matrix instructions: Graviton 3, Snapdragon X, Apple M2 and later.
#include "neon.h"

#define SPECRACE_BYTE_MATRICES

// Adds eight signed inputs of each of two rows, times two quads of signed weights. The matrix instruction yields two
// outputs of both rows, so `low` sums outputs 0 and 1, and `high` outputs 2 and 3.
INLINE void dot_two_rows(I32& low, I32& high, U32 first_quad, U32 second_quad, const int8_t* x0, const int8_t* x1) {
  const int8x16_t inputs = vcombine_s8(vld1_s8(x0), vld1_s8(x1));
  const uint32x4_t first = (uint32x4_t)first_quad, second = (uint32x4_t)second_quad;
  low = (I32)vmmlaq_s32((int32x4_t)low, inputs, (int8x16_t)vzip1q_u32(first, second));
  high = (I32)vmmlaq_s32((int32x4_t)high, inputs, (int8x16_t)vzip2q_u32(first, second));
}

// Turns the sums of two rows into `low` and `high`, or back.
INLINE void swap_inner_halves(I32& a, I32& b) {
  const I32 low = (I32)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
  b = (I32)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
  a = low;
}
