#include "layers/attention.h"

#include <cmath>

namespace specrace {

void Attention::run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const {
  const int size = padded(query.num_outputs) + 2 * padded(num_kv_heads * head_dim);
  const Rows qkv = rows_like(in, work.temporary[0], size);
  if (out.count > 0) {
    work.store_products({&query, or_null(key), or_null(value)}, in, norm, qkv);
  } else if (key) {
    const Rows kv{qkv.data + padded(query.num_outputs), qkv.stride, qkv.count, qkv.indices};
    work.store_products({&*key, or_null(value)}, in, norm, kv);
  }
  if (key) store_kv(qkv, batch, work);
  if (out.count == 0) return;
  const Rows attended = rows_like(out, work.temporary[1], output.num_inputs);
  attend(qkv, attended, batch, work);
  work.add_product(output, attended, out);
}

void Attention::store_kv(Rows qkv, const Batch& batch, Workspace& work) const {
  const int keys_at = padded(query.num_outputs), values_at = keys_at + (value ? padded(key->num_outputs) : 0);
  const int size = padded(head_dim), rotary_dim = int(rope.size());
  const float* angles = work.rope_angles[rope_index].data();
  work.parallel_for(int(batch.sequences.size()) * num_kv_heads, 2 * size, [&](int item, float* scratch) {
    const Batch::Sequence& sequence = batch.sequences[item / num_kv_heads];
    const int head = item % num_kv_heads;
    const CachedHead cached = sequence.cache->head(frees_old_pages, first_cache_head + head);
    float *new_key = scratch, *new_value = scratch + size;
    for (int row = sequence.begin_row; row < sequence.end_row; ++row) {
      key_norm.run(work.kernels, qkv[row] + keys_at + head * head_dim, head_dim, new_key, size);
      value_norm.run(work.kernels, qkv[row] + values_at + head * head_dim, head_dim, new_value, size);
      work.kernels.apply_rope(new_key, angles + row * rotary_dim, rotary_dim, head_dim, 1);
      work.kernels.store_kv(cached, batch.tokens[row].slot, new_key, new_value);
    }
  });
}

AttentionSpan Attention::span_of(int row, const Batch::Sequence& sequence, const Batch& batch) const {
  AttentionSpan span = batch.attention_span(row, window);
  if (has_block_window) span.first = std::max(0, batch.tokens[sequence.begin_row].position - window);
  if (sees_whole_block) {
    const int block_end = batch.tokens[sequence.end_row - 1].position + 1;
    span.trunk = has_block_window ? block_end : std::min(block_end, span.last + window);
    span.last = span.trunk - 1;
  }
  return span;
}

// Queries that share a key-value head read it together, in runs that are short enough to give every thread some.
// Within one key-value head, queries are numbered by their row of `attended` and then by their place in its group.
void Attention::attend(Rows qkv, Rows attended, const Batch& batch, Workspace& work) const {
  struct Run {
    const Batch::Sequence* sequence;
    CachedHead cached;
    int kv_head, first, count;
  };
  const int group_size = num_heads() / num_kv_heads, size = padded(head_dim), rotary_dim = int(rope.size());
  const int num_pairs = int(batch.sequences.size()) * num_kv_heads;
  const int min_runs = (work.num_threads() + num_pairs - 1) / num_pairs;
  std::vector<Run> runs;
  for (int row = 0; const Batch::Sequence& sequence : batch.sequences) {
    const int begin = row * group_size;
    while (row < attended.count && attended.index(row) < sequence.end_row) ++row;
    const int end = row * group_size, length = std::min(kMaxQueries, (end - begin + min_runs - 1) / min_runs);
    for (int head = 0; head < num_kv_heads; ++head) {
      const CachedHead cached = sequence.cache->head(frees_old_pages, first_cache_head + head);
      for (int at = begin; at < end; at += length)
        runs.push_back({&sequence, cached, head, at, std::min(length, end - at)});
    }
  }
  const Kernels& kernels = work.kernels;
  const float* angles = work.rope_angles[rope_index].data();
  // The scratch holds the query vectors, and after them what the kernel needs.
  const size_t num_floats = kMaxQueries * (3 * size + size_t(batch.max_pages) * kBlock);
  work.parallel_for(int(runs.size()), num_floats, [&](int item, float* scratch) {
    const Run& run = runs[item];
    Query queries[kMaxQueries];
    const float* projected[kMaxQueries];
    for (int i = 0; i < run.count; ++i) {
      const int row = attended.index((run.first + i) / group_size);
      const int head = run.kv_head * group_size + (run.first + i) % group_size;
      const int num_periods = batch.tokens[row].position / scale_period;
      const float growth = scale_growth == 0 ? 1 : 1 + scale_growth * kernels.log(float(1 + num_periods));
      float* vector = scratch + i * size;
      projected[i] = qkv.at(row) + head * head_dim * (1 + is_gated);
      query_norm.run(kernels, projected[i], head_dim, vector, size);
      kernels.apply_rope(vector, angles + row * rotary_dim, rotary_dim, head_dim, scale * growth);
      const float sink = sinks.empty() ? -INFINITY : sinks[head];
      queries[i] = {vector, attended.at(row) + head * head_dim, span_of(row, *run.sequence, batch), sink};
    }
    kernels.attend(run.cached, queries, run.count, head_dim, scratch + kMaxQueries * size);
    for (int i = 0; is_gated && i < run.count; ++i) {
      kernels.sigmoid_gate(queries[i].result, projected[i] + head_dim, head_dim);
    }
  });
}

void Attention::prepare(int hidden_size, const Attention* source, CacheLayout& layout) {
  require(0 < head_dim && head_dim <= 512, "a head's size must be from 1 to 512");
  require(int(rope.size()) <= head_dim, "RoPE has more frequencies than a head has pairs of dimensions");
  require(window > 0 && scale_period > 0, "a window must hold the token itself, and a period must be positive");
  query.require_shape(num_heads() * head_dim * (1 + is_gated), query.num_inputs);
  output.require_shape(hidden_size, num_heads() * head_dim);
  for (const RmsNorm* norm : {&query_norm, &key_norm, &value_norm}) norm->require_size_if_present(head_dim);
  require(sinks.empty() || int(sinks.size()) == num_heads(), "each head needs its sink");
  if (key) {
    num_kv_heads = key->num_outputs / head_dim;
    key->require_shape(num_kv_heads * head_dim, query.num_inputs);
    if (value) value->require_shape(key->num_outputs, query.num_inputs);
    first_cache_head = (frees_old_pages ? layout.sliding : layout.full).add_heads(num_kv_heads, head_dim);
    if (frees_old_pages) layout.window = std::max(layout.window, window);
  } else {
    require(!value && source && source->head_dim == head_dim && source->window == window,
            "shared keys and values must come from an earlier layer with the same heads and window");
    num_kv_heads = source->num_kv_heads;
    frees_old_pages = source->frees_old_pages;
    first_cache_head = source->first_cache_head;
  }
  require(num_heads() % num_kv_heads == 0, "heads must form equal groups");
}

}  // namespace specrace
