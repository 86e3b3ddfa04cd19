// The attention block: grouped-query attention with RoPE, over a tree of tokens in a paged cache.
#pragma once

#include "cache/batch.h"
#include "layers/rope.h"
#include "layers/workspace.h"

namespace specrace {

struct Attention {
  Matrix query;
  std::optional<Matrix> key;    // Without it, the block attends to the cache of the layer `kv_source`.
  std::optional<Matrix> value;  // Without it, the values are the keys before their norm and RoPE.
  Matrix output;
  RmsNorm query_norm, key_norm;  // The norms apply to each head, and may be absent.
  Rope rope;                     // RoPE turns the first dimensions of a head, which may be all or none.
  int head_dim;
  int window;   // A token attends to this many positions, including its own.
  float scale;  // The factor for the scores before the softmax.

  bool frees_old_pages = false;  // The cache drops the keys and values that have left the window.
  RmsNorm value_norm = {};
  int kv_source = -1;
  bool is_gated = false;          // `query` also yields a gate after each head, whose sigmoid multiplies the result.
  std::vector<float> sinks = {};  // Each head may have a score that takes a share of the softmax, and has no value.
  // The scores are also multiplied by 1 + growth * log(1 + floor(position / period)).
  float scale_growth = 0;
  int scale_period = 1;
  // The next two are for a draft head whose inputs are blocks: chains that directly follow the text.
  bool sees_whole_block = false;  // A token also attends to the later ones of its block, within the window.
  bool has_block_window = false;  // The window ends where the block begins, and is the same for all its tokens.

  int num_kv_heads = 0, first_cache_head = 0, rope_index = 0;  // The decoder has these set.

  // Checks the block, and finds its place in the cache. `source` is the block of the layer `kv_source`, if any.
  void prepare(int hidden_size, const Attention* source, CacheLayout& layout);

  // Stores the keys and values of norm(in), which then needs a row for each token of the batch. Adds the block's
  // output to `out`, which has all of those tokens or some.
  void run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const;

 private:
  int num_heads() const { return output.num_inputs / head_dim; }
  AttentionSpan span_of(int row, const Batch::Sequence& sequence, const Batch& batch) const;
  void rotate(Rows qkv, Rows queries, const Batch& batch, Workspace& work) const;
  void store_kv(Rows qkv, const Batch::Sequence& sequence, int head, int page, const Batch& batch,
                const Workspace& work, float* scratch) const;
  void rotate_queries(const float* projected, int row, const Batch& batch, const Workspace& work, float* queries) const;
  void attend(Rows qkv, Rows queries, Rows attended, const Batch& batch, Workspace& work) const;
};

}  // namespace specrace
