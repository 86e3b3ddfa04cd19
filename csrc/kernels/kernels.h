// The table of vector kernels, and the memory layouts that they share.
//
// kernels/table.cpp is compiled once per instruction set. Every build gives the same bits, because each value is
// summed in one fixed order, whatever the vector width, the row count or the thread count.
//
// This header holds no inline code: the linker could pick the AVX-512 copy of it for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/weight_formats.h"

namespace specrace {

// docs/arithmetic.md states this version of the arithmetic. Any change to the bits of a logit needs a new one.
constexpr int kArithmeticVersion = 2;

struct Panel {
  Format format;
  std::byte* data;
  int num_blocks;
};

// Up to 32 rows of a checkpoint's matrix, in f32, f16 or bf16.
struct StoredRows {
  Format format;
  const std::byte* data;
  int num_rows, num_columns;
};

// The inputs of a product lie as [block][row], rounded or quantised to suit weights of the given format.
struct Activations {
  Format format;
  void* data;  // There is room for 32 floats per block and row.
  int num_rows;
  int first_row = 0, stride = num_rows;  // A product may take a slice of the `stride` rows that are stored.
};

// One key-value head of one layer in a sequence's cache. A page holds 32 slots, and for each head
// the keys as one panel (slots are its outputs), then the values as one block per 32 dimensions (slots are inputs).
struct CachedHead {
  Format format;  // f16 or f32
  std::byte* const* pages;
  int num_pages;
  size_t offset;   // The head starts at this byte of each page.
  int num_blocks;  // The head's size in blocks.
};

// A query attends to the positions from `first` to `last`. Those before `trunk` lie in the slot of the same number.
// The others are the query's ancestors in a draft tree, and the query itself.
struct AttentionSpan {
  int first, trunk, last;
  const int* branch_slots;  // [position - trunk]
};

// Attention is summed in segments of this many positions, counted from the start of the text.
constexpr int kSegment = 256;

// A partial result covers some of a query's positions. It lies in memory as this header, and then the sums of the
// weighted values, padded to whole blocks. A weight is exp(score - max_score).
struct alignas(64) PartialAttention {
  float max_score, total_weight;
};
static constexpr int partial_floats(int head_dim) {
  return sizeof(PartialAttention) / sizeof(float) + padded(head_dim);
}

struct Query {
  const float* vector;  // The query is rotated, scaled and padded to whole blocks.
  AttentionSpan span;   // The span lies within one segment.
  PartialAttention* result;
};
constexpr int kMaxQueries = 48;      // Up to this many queries share one read of the cache.
constexpr int kUnpackedOutputs = 4;  // `multiply_unpacked` takes this many rows of weights at a time.

// A gated network computes g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset), after capping its gate g and the
// size of its other branch u at `limit`. The defaults give SwiGLU, and a cubic term gives GELU's tanh form.
struct ActivationFunction {
  float linear = 1, cubic = 0, limit = __builtin_inff(), up_offset = 0;
};

// A token's inputs to a causal convolution and then its ancestors', each with its weights.
constexpr int kMaxConvolutionTaps = 8;
struct ConvolutionTaps {
  const float *inputs[kMaxConvolutionTaps], *weights[kMaxConvolutionTaps];
  int count;
};

// One token's part in the delta rule, for 32 columns of one head's state.
struct DeltaToken {
  const float *query, *key, *value;
  float beta, decay;
};

struct Kernels {
  const char* name;

  void (*pack)(const StoredRows&, const Panel&);
  void (*unpack)(const Panel&, int output, float* weights);
  // The next three are for bf16 panels in the form of compressed_bf16.h. Packing needs room for a header and a plain
  // panel, and returns how many bytes it took.
  size_t (*pack_compressed)(const StoredRows&, const Panel&);
  void (*unpack_compressed)(const Panel&, int output, float* weights);
  void (*multiply_compressed)(const Panel&, const Activations&, float* sums);

  void (*rms_norm)(const float* values, const float* weight, int size, float epsilon, float* result);
  void (*quantize_activations)(const float* values, int first_block, int num_blocks, const Activations&, int row);
  void (*gather_activations)(const Activations& from, const int* rows, int num_blocks, const Activations& to);
  void (*multiply)(const Panel&, const Activations&, float* sums);  // The products are added to sums[row][32].
  // The next two set results[row][0..3] to widened inputs times four rows of bf16 weights. `size` is a multiple of 32.
  void (*widen)(const uint16_t* values, size_t size, float* result);
  void (*multiply_unpacked)(const uint16_t* weights, const float* inputs, int num_rows, size_t size, float* results,
                            size_t stride);

  // The next four overwrite their first array. `size` is a multiple of 32, except for `sigmoid_gate`.
  void (*activate)(const ActivationFunction&, float* gates, const float* ups, int size);
  void (*sigmoid_gate)(float* values, const float* gates, int size);
  void (*add_scaled)(float* totals, const float* values, int size, float scale);
  void (*scale_logits)(float* logits, int size, float scale, float cap);

  // Writes exp(value - largest value) for each of `size` values, and returns their sum.
  float (*softmax_terms)(const float* values, int size, float* terms);

  // Sums inputs * weights over the taps, for `size` channels from `first` on. Writes gates * sum, or without gates
  // silu(sum), padded to whole blocks.
  void (*convolve)(const ConvolutionTaps&, int first, int size, const float* gates, float* result);
  // Turns a token's raw betas and decays, which are padded to whole blocks, into the factors of the delta rule.
  void (*delta_gates)(float* betas, float* decays, const float* decay_rates, const float* step_biases, int size);
  // The states are [key_dim][32], and may be the same, as may `result` and the value. `key_dim` is a multiple of 32.
  void (*delta_step)(const DeltaToken&, int key_dim, const float* state, float* next_state, float* result);

  // `angles` has the cosines and then the sines. The dimensions from `rotary_dim` on are only scaled.
  void (*apply_rope)(float* head, const float* angles, int rotary_dim, int head_dim, float scale);
  void (*store_kv)(const CachedHead&, int slot, const float* key, const float* value);
  // For each query, `scratch` needs 32 floats per page and 64 per block of the head.
  void (*attend)(const CachedHead&, const Query*, int num_queries, float* scratch);
  // Adds a segment's result to that of the positions before it.
  void (*fold_attention)(PartialAttention& earlier, const PartialAttention& segment, int head_dim);

  // Writes the noise of the given tokens, or of the first `size` tokens if `tokens` is null.
  void (*gumbel)(uint64_t key, uint32_t position, const int* tokens, int size, float* noise);
  float (*max_value)(const float* values, int size);  // The result is NaN if any value is NaN.
  // Writes (logits - max_value) * scale + noise, or -infinity where the first term is below `cutoff`.
  void (*race_scores)(const float* logits, const float* noise, int size, float max_value, float scale, float cutoff,
                      float* result);
  // Returns the sum of exp((values - max_value) * scale). It stores the terms too, unless `terms` is null.
  double (*sum_exp)(const float* values, int size, float max_value, float scale, float* terms);
  double (*sum_above)(const float* values, int size, float cutoff);
  // Returns the first index from `start` on with a value in (low, high], or else `size`.
  int (*next_between)(const float* values, int start, int size, float low, float high);
  float (*log)(float);
};

namespace portable { extern const Kernels kTable; }
namespace avx2 { extern const Kernels kTable; }
namespace avxvnni { extern const Kernels kTable; }
namespace avx512vnni { extern const Kernels kTable; }
namespace avx512 { extern const Kernels kTable; }
namespace neon { extern const Kernels kTable; }
namespace i8mm { extern const Kernels kTable; }

}  // namespace specrace
