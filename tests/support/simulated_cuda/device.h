// What NVRTC builds in, for a kernel that g++ compiles. driver.cpp runs the threads, and defines what is only declared.

#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())
#define __shared__ static  // One block runs at a time.

typedef __SIZE_TYPE__ size_t;
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
extern "C" {
extern uint4 threadIdx, blockIdx;
void __syncthreads();
int __dp4a(int a, int b, int sum);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors);
void multiply_in_warp(int num_rows, int* const* d, const unsigned* a, unsigned b, const int* c);
float fmaf(float a, float b, float c), sqrtf(float value);
}

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// Each `asm` becomes a call of the function that is named after its instruction, with the operands in PTX's order.
static void cvt_f32_f16(float* d, unsigned short a) { *d = __builtin_bit_cast(_Float16, a); }
static void cvt_rn_f16_f32(unsigned short* d, float a) { *d = __builtin_bit_cast(unsigned short, (_Float16)a); }
#define MMA(m)                                                                                                      \
  static void mma_sync_aligned_m##m##n8k16_row_col_s32_s8_s8_s32(int* const(&d)[m / 4], const unsigned (&a)[m / 8], \
                                                                 const unsigned (&b)[1], const int (&c)[m / 4]) {   \
    multiply_in_warp(m, d, a, b[0], c);                                                                             \
  }
MMA(8)
#if __CUDA_ARCH__ >= 800
MMA(16)
#endif

// The driver copies a launch's arguments by these sizes, and `start` hands them to the kernel.
struct Kernel {
  const char* name;
  void (*start)(void** arguments);
  size_t sizes[32];
};

template <auto kernel, class... Types>
static constexpr Kernel describe(const char* name, void (*)(Types...)) {
  struct Call {  // Braces evaluate the arguments in order.
    Call(Types... arguments) { kernel(arguments...); }
  };
  return {name, [](void** next) { Call{*(Types*)*next++...}; }, {sizeof(Types)...}};
}
