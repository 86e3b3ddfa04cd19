// Vector types of kLanes lanes, and the operations that compilers supply on every instruction set.
//
// Each instruction set's header sets kLanes, includes this file, and adds the rest:
//   fma(a, b, c)             a * b + c, rounded once
//   load_half, store_half    fp16 conversions, to nearest even
//   load_bf16                widens bf16 to floats
//   load_bytes               widens signed bytes to lanes
//   look_up(table, indices)  replaces each byte, which is below 16, by that entry of a table of 16 bytes
//   zip_bytes(a, b)          interleaves the bytes of a and b within every 16; a gets the first halves, b the second
//   ready_bytes(quants)      puts unsigned 8-bit quants into the form that dot_bytes takes
//   dot_bytes(sum, w, x)     adds four (quant - 128 + kByteOffset) * x to each lane, where x is signed
//   dot_small(sum, w, x)     adds four w * x for w in 0..127, in a form that small_total turns into the lane's sum
//   dot_pairs(sum, w, x)     where SPECRACE_BF16_PAIRS is defined: two bf16 fused multiply-adds, the odd one first
//   dot_two_rows             where SPECRACE_BYTE_MATRICES is defined: see i8mm.h
//   kHasNarrowSums           whether dot_small sums in 16 bits, each for two bytes of a lane
//   kSumRegisters, kTileRows how many sums fit in registers, and the most rows to work on at once
//   kPackedRows              the most rows that read quants as they are stored; more rows unpack them first
//   kUnpackedRows, kUnpackedVectors  the size of a tile that reads unpacked quants
//   kUnpackedBlocks          how many blocks are unpacked at a time

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

struct LookupBytes {
  uint8_t values[16];
};

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Compilers would otherwise reorder a long integer sum, or load its weights again for each row.
template <class Vector>
INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#if defined(__AVX2__)
  if constexpr (kHasNarrowSums) asm volatile("" : "+v"(value));
#endif
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE U32 splat_bits(uint32_t value) { return value + U32{}; }
INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

// `larger` and `smaller` keep a NaN in their first argument.
template <class T>
INLINE T larger(T a, T b) {
  return b > a ? b : a;
}

template <class T>
INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}
