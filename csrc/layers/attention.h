// The attention block: grouped-query attention with RoPE, over a tree of tokens in a paged cache.
#pragma once

#include "cache/batch.h"
#include "layers/rope.h"
#include "layers/workspace.h"

namespace specrace {

struct Attention {
  Matrix query, key, value, output;
  RmsNorm query_norm, key_norm;  // They apply to each head, and may be empty.
  Rope rope;
  int head_dim;
  int window;                                // A token attends to this many positions, including its own.
  float scale;                               // It multiplies the scores before the softmax.
  int first_cache_head = 0, rope_index = 0;  // The decoder sets these places in the cache and in the workspace.

  int num_kv_heads() const { return key.num_outputs / head_dim; }
  void check(int hidden_size) const;

  // Stores the keys and values of norm(in), which has a row for each token of the batch. Then adds the block's output
  // to `out`, which is `in` or a subset of it.
  void run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const;
  void store_kv(Rows qkv, const Batch& batch, Workspace& work) const;
  void attend(Rows qkv, Rows attended, const Batch& batch, Workspace& work) const;
};

}  // namespace specrace
