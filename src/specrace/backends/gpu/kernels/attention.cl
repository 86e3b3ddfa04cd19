// Tree attention over a paged cache, by segments of 256 positions.
//
// A work-group takes up to HEADS query heads of one row that share their keys, and so reads each key once for them all.
// Heads are padded to HEAD_SIZE, a multiple of 32. The cache holds fp16, or floats if CACHES_FLOATS.
//
// A few rows with a long text would leave most of a GPU idle. So the first of the two launches, which stores the new
// keys and values, also attends to old segments side by side. The second folds those, and does the rest in order.

#define SEGMENT 256
#define OWN_DIMS ((HEAD_SIZE + THREADS - 1) / THREADS)

#if CACHES_FLOATS
typedef float Cached;
#define UNIT 4  // This many values make 16 bytes.
FUNCTION Cached to_cached(float value) { return value; }
FUNCTION float from_cached(Cached value) { return value; }
FUNCTION float in_unit(const uint* words, int i) { return as_float(words[i]); }
#else
typedef ushort Cached;
#define UNIT 8
FUNCTION Cached to_cached(float value) { return to_half(value); }
FUNCTION float from_cached(Cached value) { return from_half(value); }
FUNCTION float in_unit(const uint* words, int i) { return from_half((ushort)(words[i / 2] >> i % 2 * 16)); }
#endif

// csrc/layers/attention.h describes the options.
typedef struct {
  int num_heads, num_kv_heads, head_dim, rotary_dim, window, slides, is_gated, sees_whole_block, has_block_window;
  int scale_period;
  float scale, scale_growth, epsilon;
  int stride, keys_at, values_at;  // A row of the projection has queries, and then keys and values, if any.
  int num_early_segments;          // The first launch takes up to this many.
} Attention;

// What a work-group's queries see.
typedef struct {
  int first, trunk, last;
  int num_early_segments;
  GLOBAL const int* branch;
  GLOBAL const int* pages;
  int kv_head, first_head, num_heads;
} Queries;

typedef struct {
  float queries[HEADS * HEAD_SIZE], weights[SEGMENT * HEADS];
  float lanes[(HEADS + 1) * 32], maxima[HEADS * 32], tops[HEADS], masses[HEADS];
  int places[SEGMENT];
} Workspace;

FUNCTION GLOBAL const Token* own_token(GLOBAL const Batch* batch) { return (GLOBAL const Token*)(batch + 1) + GROUP_X; }

FUNCTION Queries own_queries(GLOBAL const Batch* batch, const Attention a) {
  GLOBAL const Token* token = own_token(batch);
  Queries q;
  q.first = max(0, (a.has_block_window ? token->block_first : token->position + 1) - a.window);
  q.trunk = token->trunk;
  q.last = token->position;
  if (a.sees_whole_block) {
    q.trunk = a.has_block_window ? token->block_end : min(token->block_end, q.last + a.window);
    q.last = q.trunk - 1;
  }
  const int num_old_segments = min(q.trunk, token->num_old_slots) / SEGMENT - q.first / SEGMENT;
  q.num_early_segments = max(0, min(num_old_segments, a.num_early_segments));
  q.branch = (GLOBAL const int*)batch + token->branch_at;
  q.pages = (GLOBAL const int*)batch + token->pages_at[a.slides];
  const int group_size = a.num_heads / a.num_kv_heads, num_tiles = (group_size + HEADS - 1) / HEADS;
  q.kv_head = GROUP_Y / num_tiles;
  q.first_head = q.kv_head * group_size + GROUP_Y % num_tiles * HEADS;
  q.num_heads = min(HEADS, (q.kv_head + 1) * group_size - q.first_head);
  return q;
}

// A place is 32 times the number of a page, plus a slot within it. A page has the keys as [head][unit][slot], so that
// threads with neighbouring positions read adjacent memory, and then the values as [slot][head][dimension].
FUNCTION int place_of(const Queries q, int slot) { return q.pages[slot / 32] * 32 + slot % 32; }

FUNCTION size_t key_at(const Attention a, int place, int head, int i) {
  const size_t page = (size_t)(place / 32) * 64 * a.num_kv_heads * HEAD_SIZE;
  return page + (head * HEAD_SIZE + i / UNIT * UNIT) * 32 + place % 32 * UNIT + i % UNIT;
}

FUNCTION size_t value_at(const Attention a, int place, int head, int i) {
  return (((size_t)(place / 32) * 64 + 32 + place % 32) * a.num_kv_heads + head) * HEAD_SIZE + i;
}

// Returns one dimension of a head after its norm and RoPE. `angles` has the row's cosines, and then its sines.
FUNCTION float rotated(const Attention a, GLOBAL const float* head, GLOBAL const float* norm, LOCAL const float* lanes,
                       GLOBAL const float* angles, int i) {
  const float factor = norm ? norm_factor(lanes, a.head_dim, a.epsilon) : 1.f, own = normed(head, norm, factor, i);
  if (!angles || i >= a.rotary_dim) return own;
  const int pairs = a.rotary_dim / 2, pair = i % pairs;
  const float other = normed(head, norm, factor, i < pairs ? i + pairs : pair);
  GLOBAL const float* own_angles = angles + (size_t)GROUP_X * a.rotary_dim;
  const float kept = own * own_angles[pair], turned = other * own_angles[pairs + pair];
  return i < pairs ? kept - turned : kept + turned;
}

FUNCTION void load_queries(GLOBAL const Batch* batch, const Attention a, const Queries q, GLOBAL const float* projected,
                           GLOBAL const float* norm, GLOBAL const float* angles, LOCAL Workspace* w) {
  const int step = a.head_dim * (1 + a.is_gated);
  GLOBAL const float* heads = projected + (size_t)GROUP_X * a.stride + q.first_head * step;
  FOR_EACH(i, norm ? q.num_heads * 32 : 0) w->lanes[i] = lane_of_squares(heads + i / 32 * step, a.head_dim, i % 32);
  BARRIER;
  const float periods = (float)(1 + own_token(batch)->position / a.scale_period);
  const float scale = a.scale * (a.scale_growth == 0.f ? 1.f : 1.f + a.scale_growth * logarithm(periods));
  FOR_EACH(i, HEADS * HEAD_SIZE) {
    const int h = i / HEAD_SIZE, dim = i % HEAD_SIZE;
    const bool exists = h < q.num_heads && dim < a.head_dim;
    w->queries[i] = exists ? rotated(a, heads + h * step, norm, w->lanes + h * 32, angles, dim) * scale : 0.f;
  }
  BARRIER;
}

// Leaves each head's largest score and total weight in the workspace, and the thread's weighted values in `sums`.
FUNCTION void attend_segment(const Attention a, const Queries q, GLOBAL const Cached* cache, int segment,
                             LOCAL Workspace* w, float sums[OWN_DIMS][HEADS]) {
  const int start = segment * SEGMENT, begin = max(0, q.first - start), end = min(SEGMENT, q.last + 1 - start);
  FOR_EACH(p, SEGMENT) {
    const bool is_seen = begin <= p && p < end;
    float scores[HEADS];
    UNROLL for (int h = 0; h < HEADS; ++h) scores[h] = is_seen ? 0.f : -INFINITY;
    if (is_seen) {
      const int position = start + p, place = place_of(q, position < q.trunk ? position : q.branch[position - q.trunk]);
      w->places[p] = place;
      GLOBAL const uint4* keys = (GLOBAL const uint4*)(cache + key_at(a, place, q.kv_head, 0));
      UNROLL_16 for (int unit = 0; unit < HEAD_SIZE / UNIT; ++unit) {
        const uint4 loaded = keys[unit * 32];
        const uint words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL for (int i = 0; i < UNIT; ++i) {
          const float key = in_unit(words, i);
          UNROLL for (int h = 0; h < HEADS; ++h) scores[h] =
              fused(key, w->queries[h * HEAD_SIZE + unit * UNIT + i], scores[h]);
        }
      }
    }
    UNROLL for (int h = 0; h < HEADS; ++h) w->weights[p * HEADS + h] = scores[h];
  }
  BARRIER;
  FOR_EACH(i, HEADS * 32) {
    float largest = -INFINITY;
    UNROLL for (int page = 0; page < SEGMENT / 32; ++page) largest = larger(largest, w->weights[page * 32 * HEADS + i]);
    w->maxima[i % HEADS * 32 + i / HEADS] = largest;
  }
  BARRIER;
  FOR_EACH(i, HEADS * 32) {
    const float top = largest_lane(w->maxima + i % HEADS * 32);
    float lane = 0.f;
    UNROLL for (int page = 0; page < SEGMENT / 32; ++page) {
      LOCAL float* weight = w->weights + page * 32 * HEADS + i;
      *weight = exponential(*weight - top);
      lane += *weight;
    }
    w->lanes[i % HEADS * 32 + i / HEADS] = lane;
    if (i < HEADS) w->tops[i] = top;
  }
  BARRIER;
  if (THREAD < HEADS) w->masses[THREAD] = fold(w->lanes + THREAD * 32);
  UNROLL for (int d = 0; d < OWN_DIMS; ++d) {
    const int dim = d * THREADS + THREAD, own_end = dim < HEAD_SIZE ? end : 0;
    UNROLL for (int h = 0; h < HEADS; ++h) sums[d][h] = 0.f;
    UNROLL_16 for (int p = begin; p < own_end; ++p) {
      const float value = from_cached(cache[value_at(a, w->places[p], q.kv_head, dim)]);
      UNROLL for (int h = 0; h < HEADS; ++h) sums[d][h] = fused(value, w->weights[p * HEADS + h], sums[d][h]);
    }
  }
  BARRIER;
}

// The result of an early segment is a head's sums, its largest score and its total weight.
FUNCTION size_t partial_at(const Attention a, const Queries q, int h, int index) {
  const int head = q.first_head + min(h, q.num_heads - 1);
  return (((size_t)GROUP_X * a.num_heads + head) * a.num_early_segments + index) * (HEAD_SIZE + 2);
}

FUNCTION void store_kv(GLOBAL const Batch* batch, const Attention a, const Queries q, GLOBAL const float* projected,
                       GLOBAL const float* key_norm, GLOBAL const float* value_norm, GLOBAL const float* angles,
                       GLOBAL Cached* cache, LOCAL Workspace* w) {
  GLOBAL const float* row = projected + (size_t)GROUP_X * a.stride + q.kv_head * a.head_dim;
  FOR_EACH(i, 64) {
    if (i < 32 ? key_norm : value_norm)
      w->lanes[i] = lane_of_squares(row + (i < 32 ? a.keys_at : a.values_at), a.head_dim, i % 32);
  }
  BARRIER;
  const int place = place_of(q, own_token(batch)->slot);
  FOR_EACH(i, HEAD_SIZE) {
    const float key = i < a.head_dim ? rotated(a, row + a.keys_at, key_norm, w->lanes, angles, i) : 0.f;
    const float value = i < a.head_dim ? rotated(a, row + a.values_at, value_norm, w->lanes + 32, 0, i) : 0.f;
    cache[key_at(a, place, q.kv_head, i)] = to_cached(key);
    cache[value_at(a, place, q.kv_head, i)] = to_cached(value);
  }
}

// The work-groups are [row][tile of heads][1 + early segment]. The first of each key head stores, if the layer has
// keys.
KERNEL store_and_attend_early(GLOBAL const Batch* batch, const Attention a, GLOBAL const float* projected,
                              GLOBAL const float* angles, GLOBAL Cached* cache, GLOBAL float* partials,
                              GLOBAL const float* query_norm, GLOBAL const float* key_norm,
                              GLOBAL const float* value_norm) {
  SHARED Workspace w;
  if (GROUP_X >= batch->num_rows) return;
  const Queries q = own_queries(batch, a);
  if (GROUP_Z == 0 && a.keys_at && q.first_head % (a.num_heads / a.num_kv_heads) == 0) {
    store_kv(batch, a, q, projected, key_norm, value_norm, angles, cache, &w);
  } else if (GROUP_Z > 0 && GROUP_Z <= q.num_early_segments) {
    float sums[OWN_DIMS][HEADS];
    load_queries(batch, a, q, projected, query_norm, angles, &w);
    attend_segment(a, q, cache, q.first / SEGMENT + GROUP_Z - 1, &w, sums);
    UNROLL for (int h = 0; h < HEADS; ++h) {
      if (h >= q.num_heads) continue;
      GLOBAL float* partial = partials + partial_at(a, q, h, GROUP_Z - 1);
      UNROLL for (int d = 0; d < OWN_DIMS; ++d) {
        if (d * THREADS + THREAD < HEAD_SIZE) partial[d * THREADS + THREAD] = sums[d][h];
      }
      if (THREAD < 2) partial[HEAD_SIZE + THREAD] = THREAD ? w.masses[h] : w.tops[h];
    }
  }
  BARRIER;
}

typedef struct {
  float top, mass, sums[OWN_DIMS];
} Softmax;

FUNCTION Softmax folded(const Softmax earlier, const Softmax segment) {
  Softmax both;
  both.top = larger(earlier.top, segment.top);
  const float kept = exponential(earlier.top - both.top), added = exponential(segment.top - both.top);
  both.mass = fused(segment.mass, added, earlier.mass * kept);
  UNROLL for (int d = 0; d < OWN_DIMS; ++d) both.sums[d] = fused(segment.sums[d], added, earlier.sums[d] * kept);
  return both;
}

// The work-groups are [row][tile of heads]. Heads of whole blocks become the inputs of the output matrix at once.
// Others are written to `floats` side by side.
KERNEL attend(GLOBAL const Batch* batch, const Attention a, GLOBAL const float* projected, GLOBAL const float* angles,
              GLOBAL const Cached* cache, GLOBAL const float* partials, GLOBAL const float* query_norm,
              GLOBAL const float* sinks, GLOBAL float* floats, GLOBAL QuantizedBlock* quants) {
  SHARED Workspace w;
  if (GROUP_X >= batch->num_rows) return;
  const Queries q = own_queries(batch, a);
  load_queries(batch, a, q, projected, query_norm, angles, &w);
  Softmax totals[HEADS], segment;
  UNROLL for (int h = 0; h < HEADS; ++h) {
    totals[h].top = sinks && h < q.num_heads ? sinks[q.first_head + h] : -INFINITY;
    totals[h].mass = 1.f;
    UNROLL for (int d = 0; d < OWN_DIMS; ++d) totals[h].sums[d] = 0.f;
  }
  for (int index = 0; index < q.num_early_segments; ++index) {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      GLOBAL const float* partial = partials + partial_at(a, q, h, index);
      segment.top = partial[HEAD_SIZE];
      segment.mass = partial[HEAD_SIZE + 1];
      UNROLL for (int d = 0; d < OWN_DIMS; ++d) segment.sums[d] = partial[min(d * THREADS + THREAD, HEAD_SIZE - 1)];
      totals[h] = folded(totals[h], segment);
    }
  }
  NO_UNROLL for (int index = q.first / SEGMENT + q.num_early_segments; index <= q.last / SEGMENT; ++index) {
    float sums[OWN_DIMS][HEADS];
    attend_segment(a, q, cache, index, &w, sums);
    UNROLL for (int h = 0; h < HEADS; ++h) {
      segment.top = w.tops[h];
      segment.mass = w.masses[h];
      UNROLL for (int d = 0; d < OWN_DIMS; ++d) segment.sums[d] = sums[d][h];
      totals[h] = folded(totals[h], segment);
    }
  }
  BARRIER;

  const size_t first = (size_t)GROUP_X * padded(a.num_heads * a.head_dim) + q.first_head * a.head_dim;
  UNROLL for (int i = 0; i < HEADS * OWN_DIMS; ++i) {
    const int h = i / OWN_DIMS, d = i % OWN_DIMS, dim = d * THREADS + THREAD;
    if (h >= q.num_heads || dim >= a.head_dim) continue;
    float result = totals[h].sums[d] * (1.f / totals[h].mass);
    if (a.is_gated) {
      result = times_sigmoid(result,
                             projected[(size_t)GROUP_X * a.stride + (2 * (q.first_head + h) + 1) * a.head_dim + dim]);
    }
    if (a.head_dim == HEAD_SIZE) w.queries[h * HEAD_SIZE + dim] = result;
    else floats[first + h * a.head_dim + dim] = result;
  }
  BARRIER;
  FOR_EACH(block, a.head_dim == HEAD_SIZE ? q.num_heads * HEAD_SIZE / 32 : 0) {
    write_local_inputs(w.queries + block * 32, floats, quants, first / 32 + block);
  }
  BARRIER;
}
