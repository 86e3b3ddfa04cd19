#include "runtime/cpu.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace specrace {

#if defined(__x86_64__)

std::vector<const Kernels*> supported_kernels() {
  // The builtin also checks that the system saves the wide registers. Older compilers lack names for the others.
  unsigned a, b, c, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  const bool has_bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  const bool has_avxvnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  if (!has_avx2) return {&portable::kTable};
  std::vector<const Kernels*> supported{&avx2::kTable, &portable::kTable};
  if (has_avxvnni) supported.insert(supported.begin(), &avxvnni::kTable);
  if (has_avx512) supported.insert(supported.begin(), &avx512vnni::kTable);
  // Intel's vdpbf16ps is slower than the two fused multiply-adds that it replaces.
  if (has_avx512 && has_bf16)
    supported.insert(supported.begin() + (__builtin_cpu_is("intel") ? 1 : 0), &avx512::kTable);
  return supported;
}

constexpr uint64_t kFlushingMode = 0x9fc0;  // Flush inputs and results, round to nearest, and trap nothing.
static uint64_t float_mode() { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
void cpu_relax() { _mm_pause(); }

#elif defined(__aarch64__)

std::vector<const Kernels*> supported_kernels() {
#if defined(__linux__)
  constexpr unsigned long kHasI8mm = 1 << 13;  // Older headers lack HWCAP2_I8MM.
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return {&portable::kTable};
  if (getauxval(AT_HWCAP2) & kHasI8mm) return {&i8mm::kTable, &neon::kTable, &portable::kTable};
#elif defined(__APPLE__)
  // Nobody has timed these kernels on a Mac, so they run there only on request.
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) return {&neon::kTable, &i8mm::kTable, &portable::kTable};
#endif
  return {&neon::kTable, &portable::kTable};
}

constexpr uint64_t kFlushingMode = 1 << 24;
static uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
void cpu_relax() { asm volatile("yield"); }

#else
#error "specrace needs an x86-64 or a 64-bit Arm processor"
#endif

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(kFlushingMode); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

}  // namespace specrace
