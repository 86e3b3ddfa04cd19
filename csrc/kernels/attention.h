// Tree attention over a paged cache, as two products that reuse the matrix tiles.
//
// A query's result must not depend on which slots hold its ancestors. So scores are computed by slot, moved to the
// place of their position, and from there on everything is summed by position: the softmax in lane position % 32,
// the values in position order. Keys that a query cannot see take no part, not even with weight zero.
//
// Each segment of positions has a softmax of its own, so that any thread can compute it. The segments are then folded
// in order. They follow the position and never the call, so the bits do not depend on who computed what.

INLINE float* sums_of(const PartialAttention& partial) { return (float*)(&partial + 1); }

// The scores lie as [page][query][32 slots]. They are the sums of the first product and the inputs of the second.
struct Scores {
  float* data;
  int first_page, num_queries;

  INLINE float* page(int page, int query) const { return data + ((page - first_page) * num_queries + query) * kBlock; }
  INLINE float& at(int slot, int query) const { return page(slot / kBlock, query)[slot % kBlock]; }
};

INLINE int slot_of(const AttentionSpan& span, int position) {
  return position < span.trunk ? position : span.branch_slots[position - span.trunk];
}

// Moves one query's scores from their slots to their positions, and hides those outside its span.
void order_by_position(const Scores& scores, int query, const AttentionSpan& span) {
  for (int position = larger(span.first, span.trunk); position <= span.last; ++position) {
    scores.at(position, query) = scores.at(slot_of(span, position), query);
  }
  for (int i = 0; i < span.first % kBlock; ++i) scores.page(span.first / kBlock, query)[i] = -kInfinity;
  for (int i = span.last % kBlock + 1; i < kBlock; ++i) scores.page(span.last / kBlock, query)[i] = -kInfinity;
}

// One query's softmax is taken a page at a time so that each step finds its scores in the L1 cache.
// Every page must go through `observe`, in any order, before any goes through `weigh`, in the order of positions.
struct Softmax {
  F32 maxima;
  LaneSum sum;

  INLINE void observe(const float* scores) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) maxima = larger(maxima, load<F32>(scores + i));
  }
  INLINE void finish_observing() { maxima = splat(largest_lane(maxima)); }

  // Turns scores into weights that are not yet normalised.
  INLINE void weigh(const float* scores, float* weights) {
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      const F32 part = exp_without_cap(load<F32>(scores + v * kLanes) - maxima);
      store(weights + v * kLanes, part);
      sum.parts[v] += part;
    }
  }
};

template <class F>
struct Head {
  static constexpr size_t kBytes = block_bytes(F::kFormat);
  const CachedHead& cache;

  INLINE std::byte* keys(int page) const { return cache.pages[page] + cache.offset; }
  INLINE std::byte* values(int page, int block) const { return keys(page) + (cache.num_blocks + block) * kBytes; }

  void store_kv(int slot, const float* key, const float* value) const {
    const int page = slot / kBlock, lane = slot % kBlock;
    for (int i = 0; i < cache.num_blocks * kBlock; i += kLanes) {
      F::store_weights(values(page, i / kBlock), lane * kBlock + i % kBlock, load<F32>(value + i));
      std::byte rounded[sizeof(F32)];
      F::store_weights(rounded, 0, load<F32>(key + i));
      UNROLL for (int j = 0; j < kLanes; ++j) {
        std::byte* to = keys(page) + ((i + j) * kBlock + lane) * F::kWeightBytes;
        __builtin_memcpy(to, rounded + j * F::kWeightBytes, F::kWeightBytes);
      }
    }
  }

  // Adds one query's weighted values of positions [begin, end) to its sums, which lie as [block][query][32].
  void add_values(const Scores& weights, int query, const AttentionSpan& span, int begin, int end, float* sums) const {
    for (int b = 0; b < cache.num_blocks && begin < end; ++b) {
      float* block_sums = sums + (b * weights.num_queries + query) * kBlock;
      F32 parts[kBlockVectors];
      UNROLL for (int v = 0; v < kBlockVectors; ++v) parts[v] = load<F32>(block_sums + v * kLanes);
      for (int position = begin; position < end; ++position) {
        const unsigned slot = slot_of(span, position);
        const std::byte* block = values(slot / kBlock, b);
        const F32 weight = splat(weights.at(position, query));
        UNROLL for (int v = 0; v < kBlockVectors; ++v) {
          parts[v] = fma(F::load_weights(block, slot % kBlock * kBlock + v * kLanes), weight, parts[v]);
        }
      }
      UNROLL for (int v = 0; v < kBlockVectors; ++v) store(block_sums + v * kLanes, parts[v]);
    }
  }

  void attend(const Query* queries, int num_queries, float* scratch) const {
    // Pages [first_page, last_page] hold a key of some query. Pages [shared_begin, shared_end) are seen whole by all.
    int first_page = INT32_MAX, last_page = 0, shared_begin = 0, shared_end = INT32_MAX;
    for (int q = 0; q < num_queries; ++q) {
      const AttentionSpan& span = queries[q].span;
      first_page = smaller(first_page, span.first / kBlock);
      last_page = larger(last_page, slot_of(span, span.last) / kBlock);
      shared_begin = larger(shared_begin, (span.first + kBlock - 1) / kBlock);
      shared_end = smaller(shared_end, smaller(span.trunk, span.last + 1) / kBlock);
    }
    if (shared_begin >= shared_end) shared_begin = shared_end = 0;

    const int num_blocks = cache.num_blocks, page_floats = num_queries * kBlock;
    auto* inputs = reinterpret_cast<typename F::Input*>(scratch);  // [block][query], and later a page's weights
    float* sums = scratch + num_blocks * page_floats;              // [block][query][32]
    const Scores scores{sums + num_blocks * page_floats, first_page, num_queries};
    for (int b = 0; b < num_blocks; ++b) {
      for (int q = 0; q < num_queries; ++q) F::store_input(queries[q].vector + b * kBlock, inputs[b * num_queries + q]);
    }

    // Pages lie far apart, so each product prefetches a later page. The last keys prefetch the first values, and the
    // last values the next segment's keys.
    constexpr int kPagesAhead = 2;
    const auto upcoming_keys = [&](int page) {
      return reinterpret_cast<uintptr_t>(
          page <= last_page ? keys(page) : values(smaller(first_page + page - last_page - 1, last_page), 0));
    };
    const auto upcoming_values = [&](int page, int block) {
      const bool is_next_segment = page > last_page && page < cache.num_pages;
      return reinterpret_cast<uintptr_t>(is_next_segment ? keys(page) + block * kBytes
                                                         : values(smaller(page, last_page), block));
    };
    const Tiling tiling(num_queries);
    Softmax softmaxes[kMaxQueries];
    for (int q = 0; q < num_queries; ++q) softmaxes[q] = {splat(-kInfinity), LaneSum{}};
    for (int page = first_page; page <= last_page; ++page) {
      for (int i = 0; i < page_floats; i += kLanes) store(scores.page(page, 0) + i, F32{});
      const KBlock<F> k_block{keys(page), num_blocks, inputs, num_queries, scores.page(page, 0)};
      tiling.add(k_block, upcoming_keys(page + kPagesAhead));
      if (page < shared_begin || page >= shared_end) continue;
      for (int q = 0; q < num_queries; ++q) softmaxes[q].observe(scores.page(page, q));
    }

    // Each query takes its own pages before the shared ones, then all take those together, and then the rest.
    const auto add_own_positions = [&](int q, int begin, int end) {
      for (int page = begin / kBlock; begin < end && page * kBlock < end; ++page) {
        softmaxes[q].weigh(scores.page(page, q), scores.page(page, q));
      }
      add_values(scores, q, queries[q].span, begin, end, sums);
    };
    for (int i = 0; i < num_blocks * page_floats; i += kLanes) store(sums + i, F32{});
    for (int q = 0; q < num_queries; ++q) {
      const AttentionSpan& span = queries[q].span;
      order_by_position(scores, q, span);
      for (int page = span.first / kBlock; page < shared_begin; ++page) softmaxes[q].observe(scores.page(page, q));
      for (int page = larger(span.first / kBlock, shared_end); page <= span.last / kBlock; ++page) {
        softmaxes[q].observe(scores.page(page, q));
      }
      softmaxes[q].finish_observing();
      add_own_positions(q, span.first, shared_begin * kBlock);
    }
    for (int page = shared_begin; page < shared_end; ++page) {
      for (int q = 0; q < num_queries; ++q) softmaxes[q].weigh(scores.page(page, q), inputs[q].values);
      for (int b = 0; b < num_blocks; ++b) {
        const KBlock<F> k_block{values(page, b), 1, inputs, num_queries, sums + b * page_floats};
        tiling.add(k_block, upcoming_values(page + kPagesAhead, b));
      }
    }
    for (int q = 0; q < num_queries; ++q) {
      const AttentionSpan& span = queries[q].span;
      add_own_positions(q, larger(span.first, shared_end * kBlock), span.last + 1);
      *queries[q].result = {softmaxes[q].maxima[0], softmaxes[q].sum.total()};
      for (int i = 0; i < num_blocks * kBlock; i += kLanes) {
        store(sums_of(*queries[q].result) + i, load<F32>(sums + i / kBlock * page_floats + q * kBlock + i % kBlock));
      }
    }
  }
};

void store_kv(const CachedHead& cache, int slot, const float* key, const float* value) {
  if (cache.format == Format::f32) return Head<FloatFormat<Format::f32>>{cache}.store_kv(slot, key, value);
  Head<FloatFormat<Format::f16>>{cache}.store_kv(slot, key, value);
}

void attend(const CachedHead& cache, const Query* queries, int num_queries, float* scratch) {
  if (cache.format == Format::f32) return Head<FloatFormat<Format::f32>>{cache}.attend(queries, num_queries, scratch);
  Head<FloatFormat<Format::f16>>{cache}.attend(queries, num_queries, scratch);
}

// Both results are rescaled to the larger of their maxima, as in an online softmax.
void fold_attention(PartialAttention& earlier, const PartialAttention& segment, int head_dim) {
  const float max_score = larger(earlier.max_score, segment.max_score);
  const F32 kept = exp_without_cap(splat(earlier.max_score - max_score));
  const F32 added = exp_without_cap(splat(segment.max_score - max_score));
  const auto fold = [&](F32 before, F32 after) { return fma(after, added, before * kept); };
  earlier = {max_score, fold(splat(earlier.total_weight), splat(segment.total_weight))[0]};
  for (int i = 0; i < padded(head_dim); i += kLanes) {
    store(sums_of(earlier) + i, fold(load<F32>(sums_of(earlier) + i), load<F32>(sums_of(segment) + i)));
  }
}
