#include "layers/attention.h"

#include <cmath>

#include "layers/segmented_attention.h"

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
  const Rows queries = out.count > 0 ? rows_like(out, work.temporary[2], num_heads() * padded(head_dim)) : out;
  rotate(qkv, queries, batch, work);
  if (out.count == 0) return;
  const Rows attended = rows_like(out, work.temporary[1], output.num_inputs);
  attend(qkv, queries, attended, batch, work);
  work.add_product(output, attended, out);
}

// One job rotates the queries, and stores the keys and values. An item is a row of queries, or one head of one page.
void Attention::rotate(Rows qkv, Rows queries, const Batch& batch, Workspace& work) const {
  std::vector<std::pair<const Batch::Sequence*, int>> pages;
  for (const Batch::Sequence& sequence : key ? std::span(batch.sequences) : std::span<const Batch::Sequence>()) {
    const int end_slot = sequence.first_slot + sequence.end_row - sequence.begin_row;
    for (int page = sequence.first_slot / kBlock; page < blocks_for(end_slot); ++page)
      pages.push_back({&sequence, page});
  }
  const int num_stores = int(pages.size()) * num_kv_heads;
  const double num_heads_moved = queries.count * num_heads() + (key ? 8.0 * qkv.count * num_kv_heads : 0);
  const Job job{"rotation", num_stores + queries.count, kWorkPerFloat * num_heads_moved * head_dim,
                size_t(2) * padded(head_dim)};
  work.parallel_for(job, [&](int item, float* scratch) {
    if (item < num_stores) {
      const auto [sequence, page] = pages[item / num_kv_heads];
      store_kv(qkv, *sequence, item % num_kv_heads, page, batch, work, scratch);
    } else {
      const int row = queries.index(item - num_stores);
      rotate_queries(qkv.at(row), row, batch, work, queries.at(row));
    }
  });
}

void Attention::store_kv(Rows qkv, const Batch::Sequence& sequence, int head, int page, const Batch& batch,
                         const Workspace& work, float* scratch) const {
  const int keys_at = padded(query.num_outputs), values_at = keys_at + (value ? padded(key->num_outputs) : 0);
  const int size = padded(head_dim), rotary_dim = int(rope.size());
  const CachedHead cached = sequence.cache->head(frees_old_pages, first_cache_head + head);
  const int page_row = sequence.begin_row + page * kBlock - sequence.first_slot;
  float *new_key = scratch, *new_value = scratch + size;
  for (int row = std::max(sequence.begin_row, page_row); row < std::min(sequence.end_row, page_row + kBlock); ++row) {
    key_norm.run(work.kernels, qkv[row] + keys_at + head * head_dim, head_dim, new_key, size);
    value_norm.run(work.kernels, qkv[row] + values_at + head * head_dim, head_dim, new_value, size);
    work.kernels.apply_rope(new_key, work.rope_angles[rope_index].data() + row * rotary_dim, rotary_dim, head_dim, 1);
    work.kernels.store_kv(cached, batch.tokens[row].slot, new_key, new_value);
  }
}

// Writes one row's queries, each padded to whole blocks.
void Attention::rotate_queries(const float* projected, int row, const Batch& batch, const Workspace& work,
                               float* queries) const {
  const int size = padded(head_dim), rotary_dim = int(rope.size());
  const int num_periods = batch.tokens[row].position / scale_period;
  const float growth = scale_growth == 0 ? 1 : 1 + scale_growth * work.kernels.log(float(1 + num_periods));
  const float* angles = work.rope_angles[rope_index].data() + row * rotary_dim;
  for (int head = 0; head < num_heads(); ++head) {
    query_norm.run(work.kernels, projected + head * head_dim * (1 + is_gated), head_dim, queries + head * size, size);
    work.kernels.apply_rope(queries + head * size, angles, rotary_dim, head_dim, scale * growth);
  }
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

void Attention::attend(Rows qkv, Rows queries, Rows attended, const Batch& batch, Workspace& work) const {
  SegmentedAttention attention(head_dim, size_t(attended.count) * num_heads(), work);
  const int group_size = num_heads() / num_kv_heads;
  for (int end = 0; const Batch::Sequence& sequence : batch.sequences) {
    const int begin = end;
    while (end < attended.count && attended.index(end) < sequence.end_row) ++end;
    for (int kv_head = 0; kv_head < num_kv_heads && begin < end; ++kv_head) {
      attention.start_head(sequence.cache->head(frees_old_pages, first_cache_head + kv_head));
      for (int index = begin; index < end; ++index) {
        const int row = attended.index(index);
        const AttentionSpan span = span_of(row, sequence, batch);
        for (int head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
          attention.add({queries.at(row) + head * padded(head_dim), span, sinks.empty() ? -INFINITY : sinks[head],
                         is_gated ? qkv.at(row) + (2 * head + 1) * head_dim : nullptr,
                         attended.at(row) + head * head_dim});
        }
      }
    }
  }
  attention.run(batch.max_pages);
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
