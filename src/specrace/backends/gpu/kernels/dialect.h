// The kernels are written in the C that OpenCL 1.2 and CUDA share. This file holds all that the two spell differently.
//
// A work-group has THREADS threads, which is a multiple of 32. No kernel relies on threads running in step, except the
// products on tensor cores, which only CUDA builds. Every thread of a work-group must reach each BARRIER. A kernel
// that has barriers also ends with one, or PoCL may let all threads follow the first through its last branch.

#ifdef __CUDACC__

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

// The 1 lets a work-group have all of a multiprocessor's registers. Otherwise the compiler saves some, by spilling and
// by starting loads only just before their use.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL             // A pointer into the device's memory.
#define LOCAL              // A pointer into the memory that a work-group shares.
#define SHARED __shared__  // A kernel declares that memory with this.
#define THREAD own_thread()
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define GROUP_Z ((int)blockIdx.z)
#define BARRIER __syncthreads()
#define INFINITY __uint_as_float(0x7f800000u)

// With this bound, the compiler knows how often a FOR_EACH of a constant count runs, and can start its loads together.
FUNCTION int own_thread() {
  const uint thread = threadIdx.x;
  __builtin_assume(thread < THREADS);
  return thread;
}

FUNCTION float as_float(uint bits) { return __uint_as_float(bits); }
FUNCTION uint as_uint(float value) { return __float_as_uint(value); }
FUNCTION float fused(float a, float b, float c) { return fmaf(a, b, c); }
FUNCTION float square_root(float value) { return sqrtf(value); }
FUNCTION int dot_quads(uint a, uint b, int sum) { return __dp4a((int)a, (int)b, sum); }

// Replaces each byte of `indices`, which is below 16, by that byte of a table.
FUNCTION uint look_up_bytes(const uint* table, uint indices) {
  const uint pairs = indices | indices >> 4, nibbles = __byte_perm(pairs, 0, 0x4420);
  const uint low = __byte_perm(table[0], table[1], nibbles & 0x7777);
  const uint high = __byte_perm(table[2], table[3], nibbles & 0x7777);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

FUNCTION float from_half(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FUNCTION ushort to_half(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// A warp multiplies 16 outputs by 8 rows over 16 inputs, exactly. Lane 4 * g + t gives quad t of the outputs g and
// g + 8, and of row g. It gets the sums of those two outputs with the rows 2 * t and 2 * t + 1.
FUNCTION void multiply_on_tensor_cores(uint weights, uint later_weights, uint inputs, int* sums, int* later_sums) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(later_sums[0]), "+r"(later_sums[1])
      : "r"(weights), "r"(later_weights), "r"(inputs));
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(weights), "r"(inputs));
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(later_sums[0]), "+r"(later_sums[1])
      : "r"(later_weights), "r"(inputs));
#endif
}

#else

#pragma OPENCL FP_CONTRACT OFF

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define THREAD ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define GROUP_Z ((int)get_group_id(2))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

FUNCTION float fused(float a, float b, float c) { return fma(a, b, c); }
FUNCTION float square_root(float value) { return sqrt(value); }

FUNCTION int dot_quads(uint a, uint b, int sum) {
  const char4 x = as_char4(a), y = as_char4(b);
  return sum + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}

FUNCTION uint look_up_bytes(const uint* table, uint indices) {
  uint bytes = 0;
#pragma unroll
  for (int at = 0; at < 32; at += 8) {
    const uint index = indices >> at;
    const uint word = index & 8 ? (index & 4 ? table[3] : table[2]) : (index & 4 ? table[1] : table[0]);
    bytes |= (word >> (index & 3) * 8 & 255) << at;
  }
  return bytes;
}

FUNCTION float from_half(ushort bits) { return vload_half(0, (const half*)&bits); }

FUNCTION ushort to_half(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}

#endif

#define UNROLL _Pragma("unroll")
#define UNROLL_16 _Pragma("unroll 16")  // A loop of any length starts this many loads before it waits for the first.
#define NO_UNROLL _Pragma("unroll 1")
#define FOR_EACH(index, count) for (int index = THREAD; index < (count); index += THREADS)  // The threads share it.
