// The portable kernels run on any processor. They are slow, and spell out what the other instruction sets must compute.
constexpr int kLanes = 4, kSumRegisters = 8, kTileRows = 4, kByteOffset = 128;
constexpr int kPackedRows = 2, kUnpackedRows = 2, kUnpackedVectors = 2, kUnpackedBlocks = 8;
constexpr bool kHasNarrowSums = false;
#include "vector.h"

INLINE F32 fma(F32 a, F32 b, F32 c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

INLINE F32 load_half(const void* from) {
  U32 half;
  for (int i = 0; i < kLanes; ++i) half[i] = load<uint16_t>(static_cast<const std::byte*>(from) + 2 * i);
  const U32 size = half & 0x7fff;
  const U32 normal = (size << 13) + ((127 - 15) << 23);
  const U32 denormal = (U32)(to_float((I32)size) * 0x1p-24f);
  const U32 not_finite = (size << 13) | 0x7f800000;
  return (F32)((size < 0x400 ? denormal : size < 0x7c00 ? normal : not_finite) | (half >> 15 << 31));
}

INLINE void store_half(void* to, F32 values) {
  const U32 size = (U32)values & 0x7fffffff;
  const U32 normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U32 denormal = (U32)((F32)size + 0.5f) & 0x7ff;  // Floats near 0.5 are 2^-24 apart, like fp16 denormals.
  const U32 finite = size < (127 - 14) << 23 ? denormal : smaller(normal, splat_bits(0x7c00));
  const U32 half = (size > 0x7f800000 ? splat_bits(0x7e00) : finite) | ((U32)values >> 31 << 15);
  for (int i = 0; i < kLanes; ++i) store(static_cast<std::byte*>(to) + 2 * i, uint16_t(half[i]));
}

INLINE F32 load_bf16(const void* from) {
  U32 bits;
  for (int i = 0; i < kLanes; ++i) bits[i] = load<uint16_t>(static_cast<const std::byte*>(from) + 2 * i);
  return (F32)(bits << 16);
}

INLINE I32 load_bytes(const void* from) {
  I32 values;
  for (int i = 0; i < kLanes; ++i) values[i] = static_cast<const int8_t*>(from)[i];
  return values;
}

INLINE U32 look_up(const uint8_t* table, U32 indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
}

INLINE void zip_bytes(U32& a, U32& b) {
  const auto even = bits_as<LookupBytes>(a), odd = bits_as<LookupBytes>(b);
  uint8_t zipped[32];
  for (int i = 0; i < 32; ++i) zipped[i] = (i % 2 ? odd : even).values[i / 2];
  a = load<U32>(zipped);
  b = load<U32>(zipped + 16);
}

INLINE U32 ready_bytes(U32 quants) { return quants; }
INLINE I32 dot_bytes(I32 sum, U32 w, U32 x) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (I32)(w >> shift & 255) * ((I32)(x << (24 - shift)) >> 24);
  return sum;
}
INLINE I32 dot_small(I32 sum, U32 w, U32 x) { return dot_bytes(sum, w, x); }
INLINE I32 small_total(I32 sum) { return sum; }
