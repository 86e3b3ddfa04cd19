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

  void check(int hidden_size) const {
    require(0 < head_dim && head_dim <= 512, "a head's size must be from 2 to 512");
    require(head_dim == int(rope.size()), "RoPE needs a frequency for each pair of a head's dimensions");
    require(key.num_outputs % head_dim == 0 && query.num_outputs % key.num_outputs == 0,
            "heads must form equal groups");
    query.require_shape(output.num_inputs, hidden_size);
    key.require_shape(value.num_outputs, hidden_size);
    value.require_shape(key.num_outputs, hidden_size);
    output.require_shape(hidden_size, query.num_outputs);
    for (const RmsNorm* norm : {&query_norm, &key_norm}) {
      require(norm->weight.empty() || int(norm->weight.size()) == head_dim, "a head's norm has the wrong size");
    }
    require(take_same_activations(key.format, query.format) && take_same_activations(value.format, query.format),
            "query, key and value must take the same form of activations");
    require(window > 0, "a window must hold the token itself");
  }

  // Stores the keys and values of norm(in), which has a row for each token of the batch. Then adds the block's output
  // to `out`, which is `in` or a subset of it.
  void run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const {
    const Rows qkv = rows_in(work.temporary[0], in.count, padded(query.num_outputs) + 2 * padded(key.num_outputs));
    work.store_products({&query, &key, &value}, work.inputs_for(query, in, norm), qkv);
    store_kv(qkv, batch, work);
    if (out.count == 0) return;
    const Rows attended = rows_in(work.temporary[1], in.count, query.num_outputs);
    attend(qkv, attended, batch, work);
    work.add_product(output, work.inputs_for(output, {attended.data, attended.stride, out.count, out.indices}), out);
  }

  void store_kv(Rows qkv, const Batch& batch, Workspace& work) const {
    const int keys_at = padded(query.num_outputs), values_at = keys_at + padded(key.num_outputs);
    const int num_heads = num_kv_heads(), size = padded(head_dim);
    const float* angles = work.rope_angles[rope_index].data();
    work.parallel_for(int(batch.sequences.size()) * num_heads, 2 * size, [&](int item, float* scratch) {
      const Batch::Sequence& sequence = batch.sequences[item / num_heads];
      const int head = item % num_heads;
      const CachedHead cached = sequence.cache->head(first_cache_head + head);
      float *new_key = scratch, *new_value = scratch + size;
      for (int row = sequence.begin_row; row < sequence.end_row; ++row) {
        key_norm.run(work.kernels, qkv[row] + keys_at + head * head_dim, head_dim, new_key, size);
        RmsNorm().run(work.kernels, qkv[row] + values_at + head * head_dim, head_dim, new_value, size);
        work.kernels.apply_rope(new_key, angles + row * head_dim, head_dim, 1);
        work.kernels.store_kv(cached, batch.tokens[row].slot, new_key, new_value);
      }
    });
  }

  // Queries that share a key-value head read it together, in runs that are short enough to give every thread some.
  // Within one key-value head, queries are numbered by row and then by their place in its group of heads.
  void attend(Rows qkv, Rows attended, const Batch& batch, Workspace& work) const {
    const int group_size = query.num_outputs / key.num_outputs, size = padded(head_dim);
    const int num_pairs = int(batch.sequences.size()) * num_kv_heads();
    const int min_runs = (work.num_threads() + num_pairs - 1) / num_pairs;
    work.query_runs.clear();
    for (const Batch::Sequence& sequence : batch.sequences) {
      const int begin = sequence.begin_row * group_size, end = sequence.end_row * group_size;
      const int length = std::min(kMaxQueries, (end - begin + min_runs - 1) / min_runs);
      for (int head = 0; head < num_kv_heads(); ++head) {
        const CachedHead cached = sequence.cache->head(first_cache_head + head);
        for (int at = begin; at < end; at += length) {
          work.query_runs.push_back({cached, head, at, std::min(length, end - at)});
        }
      }
    }
    const float* angles = work.rope_angles[rope_index].data();
    // The scratch holds the query vectors, and after them what the kernel needs.
    const size_t num_floats = kMaxQueries * (3 * size + size_t(batch.max_pages) * kBlock);
    work.parallel_for(int(work.query_runs.size()), num_floats, [&](int item, float* scratch) {
      const QueryRun& run = work.query_runs[item];
      Query queries[kMaxQueries];
      for (int i = 0; i < run.count; ++i) {
        const int row = (run.first + i) / group_size, head = run.kv_head * group_size + (run.first + i) % group_size;
        float* vector = scratch + i * size;
        query_norm.run(work.kernels, qkv[row] + head * head_dim, head_dim, vector, size);
        work.kernels.apply_rope(vector, angles + row * head_dim, head_dim, scale);
        queries[i] = {vector, attended[row] + head * head_dim, batch.attention_span(row, window)};
      }
      work.kernels.attend(run.cached, queries, run.count, head_dim, scratch + kMaxQueries * size);
    });
  }
};

}  // namespace specrace
