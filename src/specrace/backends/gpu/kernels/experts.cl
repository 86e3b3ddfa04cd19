// The mixture of experts. The device routes the rows and groups them by itself, so the host never waits for a router.
//
// Row r makes the choices from r * experts_per_token on, in the order of their experts' ids.

FUNCTION float comparable(float score) { return larger(-0x1.fffffep127f, score); }  // A NaN ranks last.

// Replaces the scores by their sigmoids, and writes the keys that rank them. The work-groups are the rows.
KERNEL sigmoid_scores(GLOBAL const Batch* batch, GLOBAL float* scores, int stride, int num_experts,
                      GLOBAL const float* selection_biases, GLOBAL float* keys) {
  if (GROUP_X >= batch->num_rows) return;
  FOR_EACH(expert, num_experts) {
    const size_t at = (size_t)GROUP_X * stride + expert;
    scores[at] = times_sigmoid(1.f, scores[at]);
    keys[at] = scores[at] + (selection_biases ? selection_biases[expert] : 0.f);
  }
}

FUNCTION float router_term(float score, float top, int is_sigmoid) {
  return is_sigmoid ? score : exponential(score - top);
}

// The work-groups are the rows. `keys` rank the experts, and are the scores themselves before a softmax. `ranked` is
// scratch, with room for the choices.
KERNEL choose_experts(GLOBAL const Batch* batch, GLOBAL const float* scores, GLOBAL const float* keys, int stride,
                      int num_experts, int experts_per_token, int renormalizes, int is_sigmoid,
                      GLOBAL const float* expert_scales, GLOBAL int* ranked, GLOBAL int* experts,
                      GLOBAL float* weights) {
  SHARED float maxima[32], lanes[32];
  if (GROUP_X >= batch->num_rows) return;
  const int first = GROUP_X * experts_per_token;
  scores += (size_t)GROUP_X * stride;
  keys += (size_t)GROUP_X * stride;
  FOR_EACH(expert, num_experts) {
    const float own = comparable(keys[expert]);
    int rank = 0;
    UNROLL_16 for (int other = 0; other < num_experts; ++other) {
      rank += other < expert ? comparable(keys[other]) >= own : comparable(keys[other]) > own;
    }
    if (rank < experts_per_token) ranked[first + rank] = expert;
  }
  if (THREAD < 32) {
    float largest = -INFINITY;
    for (int expert = THREAD; expert < num_experts; expert += 32) largest = larger(largest, scores[expert]);
    maxima[THREAD] = largest;
  }
  BARRIER;
  const float top = largest_lane(maxima);
  if (THREAD < 32) {
    float lane = 0.f;
    for (int expert = THREAD; expert < num_experts; expert += 32) {
      lane += router_term(scores[expert], top, is_sigmoid);
    }
    lanes[THREAD] = lane;
  }
  BARRIER;
  FOR_EACH(rank, experts_per_token) {
    const int expert = ranked[first + rank];
    const float sum = fold(lanes), total = is_sigmoid && sum == sum ? 1.f : sum;  // A NaN reaches every weight.
    float chosen = 0.f;
    int choice = first;
    for (int other = first; other < first + experts_per_token; ++other) {
      chosen += router_term(scores[ranked[other]], top, is_sigmoid);
      choice += ranked[other] < expert;
    }
    const float mass = renormalizes && total == total ? chosen + (is_sigmoid ? 1e-6f : 0.f) : total;
    const float share = router_term(scores[expert], top, is_sigmoid) / mass;
    experts[choice] = expert;
    weights[choice] = share * (expert_scales ? expert_scales[expert] : 1.f);
  }
  BARRIER;
}

// One work-group sorts the choices into tiles that each have one expert. The table is the number of tiles, and for each
// its expert, its number of choices, and room for `tile_rows` of them. `counts` is scratch, with room for the experts.
KERNEL group_by_expert(GLOBAL const Batch* batch, GLOBAL const int* experts, int num_experts, int experts_per_token,
                       int tile_rows, GLOBAL int* counts, GLOBAL int* tiles) {
  const int num_choices = batch->num_rows * experts_per_token;
  FOR_EACH(expert, num_experts) {
    int count = 0;
    UNROLL_16 for (int choice = 0; choice < num_choices; ++choice) count += experts[choice] == expert;
    counts[expert] = (count + tile_rows - 1) / tile_rows;
  }
  BARRIER;
  FOR_EACH(expert, num_experts) {
    int first_tile = 0, count = 0;
    UNROLL_16 for (int other = 0; other < expert; ++other) first_tile += counts[other];
    if (expert == num_experts - 1) *tiles = first_tile + counts[expert];
    for (int choice = 0; choice < (counts[expert] ? num_choices : 0); ++choice) {
      if (experts[choice] != expert) continue;
      GLOBAL int* tile = tiles + 1 + (first_tile + count / tile_rows) * (2 + tile_rows);
      tile[0] = expert;
      tile[1] = count % tile_rows + 1;
      tile[2 + count++ % tile_rows] = choice;
    }
  }
  BARRIER;
}

// Adds each row's weighted experts to its total. The work-groups are [row][range of outputs]. `shared` may be null, and
// its weight is the sigmoid of the score in column `gate_column`, unless that is 0.
KERNEL add_experts(GLOBAL const Batch* batch, GLOBAL const float* outputs, GLOBAL const float* weights,
                   int experts_per_token, GLOBAL const float* shared, GLOBAL const float* scores, int stride,
                   int gate_column, int size, int starts_from_zero, GLOBAL float* totals) {
  const int i = GROUP_Y * THREADS + THREAD;
  if (GROUP_X >= batch->num_rows || i >= size) return;
  const size_t at = (size_t)GROUP_X * padded(size) + i;
  float total = starts_from_zero ? 0.f : totals[at];
  for (int choice = GROUP_X * experts_per_token; choice < (GROUP_X + 1) * experts_per_token; ++choice) {
    total = fused(outputs[(size_t)choice * padded(size) + i], weights[choice], total);
  }
  const float weight = gate_column ? times_sigmoid(1.f, scores[(size_t)GROUP_X * stride + gate_column]) : 1.f;
  totals[at] = shared ? fused(shared[at], weight, total) : total;
}
