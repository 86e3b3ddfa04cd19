// This file is compiled once per instruction set, with SPECRACE_ISA naming it and SPECRACE_SIMD naming its header.
// The kernels sit in an unnamed namespace and use no library templates, so no code is shared between builds.
#include "kernels/kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace specrace::SPECRACE_ISA {
namespace {
// clang-format off: Each part builds on those before it.
#include SPECRACE_SIMD
#include "arithmetic.h"
#include "block_products.h"
#include "int8_inputs.h"
#include "quantized_products.h"
#include "many_rows.h"
#include "widened_products.h"
#include "matmul.h"
#include "unpacked_matmul.h"
#include "pack.h"
#include "compressed_bf16.h"
#include "elementwise.h"
#include "delta_rule.h"
#include "attention.h"
#include "sampling.h"
// clang-format on
}  // namespace

const Kernels kTable = {
    .name = SPECRACE_ISA_NAME,
    .pack = pack,
    .unpack = unpack,
    .pack_compressed = pack_compressed,
    .unpack_compressed = unpack_compressed,
    .multiply_compressed = multiply_compressed,
    .rms_norm = rms_norm,
    .quantize_activations = quantize_activations,
    .gather_activations = gather_activations,
    .multiply = multiply,
    .widen = widen,
    .multiply_unpacked = multiply_unpacked,
    .activate = activate,
    .sigmoid_gate = sigmoid_gate,
    .add_scaled = add_scaled,
    .scale_logits = scale_logits,
    .softmax_terms = softmax_terms,
    .convolve = convolve,
    .delta_gates = delta_gates,
    .delta_step = delta_step,
    .apply_rope = apply_rope,
    .store_kv = store_kv,
    .attend = attend,
    .fold_attention = fold_attention,
    .gumbel = gumbel,
    .max_value = max_value,
    .race_scores = race_scores,
    .sum_exp = sum_exp,
    .sum_above = sum_above,
    .next_between = next_between,
    .log = log_of,
};

}  // namespace specrace::SPECRACE_ISA
