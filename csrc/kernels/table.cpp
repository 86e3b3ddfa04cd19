// Compiled once per instruction set, with SPECRACE_ISA naming it and SPECRACE_SIMD naming its header.
// The kernels sit in an unnamed namespace and use no library templates, so no code is shared between builds.
#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace specrace::SPECRACE_ISA {
namespace {
// clang-format off: each part builds on those before it
#include SPECRACE_SIMD
#include "arithmetic.h"
#include "formats.h"
#include "matmul.h"
#include "borrowed.h"
#include "pack.h"
#include "elementwise.h"
#include "attention.h"
#include "vocabulary.h"
// clang-format on
}  // namespace

const Kernels kTable = {
    .name = SPECRACE_ISA_NAME,
    .pack = pack,
    .unpack = unpack,
    .normalize = normalize,
    .encode = encode,
    .multiply = multiply,
    .widen = widen,
    .multiply_borrowed = multiply_borrowed,
    .swiglu = swiglu,
    .rotate = rotate,
    .remember = remember,
    .attend = attend,
    .gumbel = gumbel,
    .peak = peak,
    .race_scores = race_scores,
    .sum_exp = sum_exp,
    .sum_above = sum_above,
    .next_between = next_between,
    .log = log_of,
};

}  // namespace specrace::SPECRACE_ISA
