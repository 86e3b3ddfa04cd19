// The table of vector kernels, and the memory layouts that they share.
//
// kernels/table.cpp is compiled once per instruction set. Every build gives the same bits, because each value is
// summed in one fixed order, whatever the vector width, the row count or the thread count.
//
// This header holds no inline code: the linker could pick the AVX-512 copy of it for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codings.h"

namespace specrace {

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

// The activations of a product as [block][row], rounded the way that weights of this format take them.
struct Inputs {
  Format format;
  std::byte* data;  // room for 32 floats per block and row
  int num_rows;
};

// One key-value head of one layer in a sequence's cache. A page holds 32 slots, and for each head
// the keys as one panel (slots are its outputs), then the values as one block per 32 dimensions (slots are inputs).
struct CachedHead {
  Format format;  // f16 or f32
  std::byte* const* pages;
  size_t offset;   // of this head within a page
  int num_blocks;  // the head's size, in blocks
};

// The keys that a query sees: positions first to last. Those before `trunk` lie in the slot of the same number.
// The others are the query's ancestors in a draft tree, and the query itself.
struct Sight {
  int first, trunk, last;
  const int* branch_slots;  // of positions trunk to last
};

struct Query {
  const float* vector;  // rotated, scaled and padded to whole blocks
  float* result;        // head_dim values
  Sight sight;
};
constexpr int kMaxQueries = 24;  // that share one read of the cache

constexpr int kBorrowedOutputs = 4;

struct Kernels {
  const char* name;

  void (*pack)(const StoredRows&, const Panel&);
  void (*unpack)(const Panel&, int output, float* weights);

  void (*normalize)(const float* values, const float* gains, int size, float epsilon, float* result);
  void (*encode)(const float* values, int first_block, int num_blocks, const Inputs&, int row);
  void (*multiply)(const Panel&, const Inputs&, float* sums);  // adds to sums[row][32]
  // For rows of `size` bf16 values, a multiple of 32: results[row][0..3] = widened inputs times four rows of weights.
  void (*widen)(const uint16_t* values, size_t size, float* result);
  void (*multiply_borrowed)(const uint16_t* weights, const float* inputs, int num_rows, size_t size, float* results,
                            size_t stride);
  void (*swiglu)(float* gates, const float* ups, int size);    // in place; size is a multiple of 32

  void (*rotate)(float* head, const float* cosines, const float* sines, int head_dim, float scale);
  void (*remember)(const CachedHead&, int slot, const float* key, const float* value);
  // scratch: 32 floats per query, for every page and twice for every block of the head
  void (*attend)(const CachedHead&, const Query*, int num_queries, int head_dim, float* scratch);

  // For these tokens, or if `tokens` is null for the first `size`.
  void (*gumbel)(uint64_t key, uint32_t position, const int* tokens, int size, float* noise);
  float (*peak)(const float* values, int size);  // the largest value; NaN if any is NaN
  // result = (logits - peak) * scale + noise, or -infinity where the first term is below `bar`
  void (*race_scores)(const float* logits, const float* noise, int size, float peak, float scale, float bar,
                      float* result);
  // The sum of exp((values - peak) * scale). Stores the terms too, unless `terms` is null.
  double (*sum_exp)(const float* values, int size, float peak, float scale, float* terms);
  double (*sum_above)(const float* values, int size, float bar);
  // The first index from `start` on with a value in (low, high], or else `size`.
  int (*next_between)(const float* values, int start, int size, float low, float high);
  float (*log)(float);
};

namespace portable { extern const Kernels kTable; }
namespace avx2 { extern const Kernels kTable; }
namespace avx512 { extern const Kernels kTable; }
namespace neon { extern const Kernels kTable; }

}  // namespace specrace
