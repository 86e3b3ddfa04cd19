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

struct Panel {
  Format format;
  std::byte* data;
  int num_blocks;
};

// These are up to 32 rows of a checkpoint's matrix, in f32, f16 or bf16.
struct StoredRows {
  Format format;
  const std::byte* data;
  int num_rows, num_columns;
};

// The inputs of a product lie as [block][row], rounded or quantised to suit weights of the given format.
struct Activations {
  Format format;
  void* data;  // It has room for 32 floats per block and row.
  int num_rows;
};

// This is one key-value head of one layer in a sequence's cache. A page holds 32 slots, and for each head
// the keys as one panel (slots are its outputs), then the values as one block per 32 dimensions (slots are inputs).
struct CachedHead {
  Format format;  // f16 or f32
  std::byte* const* pages;
  size_t offset;   // The head starts at this byte of each page.
  int num_blocks;  // This is the head's size in blocks.
};

// A query attends to the positions from `first` to `last`. Those before `trunk` lie in the slot of the same number.
// The others are the query's ancestors in a draft tree, and the query itself.
struct AttentionSpan {
  int first, trunk, last;
  const int* branch_slots;  // [position - trunk]
};

struct Query {
  const float* vector;  // It is rotated, scaled and padded to whole blocks.
  float* result;        // [head_dim]
  AttentionSpan span;
};
constexpr int kMaxQueries = 24;      // Up to this many queries share one read of the cache.
constexpr int kUnpackedOutputs = 4;  // `multiply_unpacked` takes this many rows of weights at a time.

struct Kernels {
  const char* name;

  void (*pack)(const StoredRows&, const Panel&);
  void (*unpack)(const Panel&, int output, float* weights);

  void (*rms_norm)(const float* values, const float* weight, int size, float epsilon, float* result);
  void (*quantize_activations)(const float* values, int first_block, int num_blocks, const Activations&, int row);
  void (*multiply)(const Panel&, const Activations&, float* sums);  // It adds to sums[row][32].
  // These set results[row][0..3] to widened inputs times four rows of bf16 weights. `size` is a multiple of 32.
  void (*widen)(const uint16_t* values, size_t size, float* result);
  void (*multiply_unpacked)(const uint16_t* weights, const float* inputs, int num_rows, size_t size, float* results,
                            size_t stride);
  void (*swiglu)(float* gates, const float* ups, int size);  // It overwrites `gates`. `size` is a multiple of 32.

  void (*apply_rope)(float* head, const float* angles, int head_dim, float scale);  // angles: [cosines, sines]
  void (*store_kv)(const CachedHead&, int slot, const float* key, const float* value);
  // For each query, `scratch` needs 32 floats per page and 64 per block of the head.
  void (*attend)(const CachedHead&, const Query*, int num_queries, int head_dim, float* scratch);

  // Writes the noise of the given tokens, or of the first `size` tokens if `tokens` is null.
  void (*gumbel)(uint64_t key, uint32_t position, const int* tokens, int size, float* noise);
  float (*max_value)(const float* values, int size);  // It returns NaN if any value is NaN.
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
namespace avx512 { extern const Kernels kTable; }
namespace neon { extern const Kernels kTable; }

}  // namespace specrace
