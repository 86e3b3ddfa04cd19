// The gated delta rule, one token at a time, and the short convolution before it. Keys are padded to KEY_SIZE.
//
// A row of the projection has a token's queries, keys and values, then its betas and decays, and then its gates. A
// record in the cache is such a row without the gates.

typedef struct {
  int num_key_heads, num_value_heads, key_dim, value_dim, num_taps, has_tiled_heads;
  int betas_at, decays_at, record_size, stride;
} Delta;

FUNCTION GLOBAL const Step* step_at(GLOBAL const Batch* batch, int index) {
  return (GLOBAL const Step*)((GLOBAL const int*)batch + batch->steps_at) + index;
}

// What the recurrence needs for one step: the queries and the keys, the values, and each head's beta and decay.
FUNCTION int values_at(const Delta d) { return 2 * d.num_key_heads * KEY_SIZE; }
FUNCTION int factors_at(const Delta d) { return values_at(d) + d.num_value_heads * d.value_dim; }
FUNCTION size_t vectors_at(const Delta d, int step) {
  return (size_t)step * padded(factors_at(d) + 2 * d.num_value_heads);
}

FUNCTION GLOBAL const float* source_of(const Delta d, GLOBAL const float* projected, GLOBAL const float* records,
                                       int source) {
  return source >= 0 ? projected + (size_t)source * d.stride
                     : records + (size_t)(kNothing - 1 - source) * d.record_size;
}

// The work-groups are [step][query heads, key heads, value heads]. `taps` lie as [channel][tap], the oldest tap first.
KERNEL convolve(GLOBAL const Batch* batch, const Delta d, GLOBAL const float* projected, GLOBAL float* records,
                GLOBAL const float* taps, GLOBAL const float* rates, GLOBAL const float* step_biases,
                GLOBAL float* vectors) {
  SHARED float lanes[32];
  if (GROUP_X >= batch->num_steps) return;
  GLOBAL const Step* step = step_at(batch, GROUP_X);
  GLOBAL const float* own = source_of(d, projected, records, step->sources[0]);
  const size_t kept = (size_t)step->kept * d.record_size;
  const int head = GROUP_Y - 2 * d.num_key_heads, is_value = head >= 0, size = is_value ? d.value_dim : d.key_dim;
  const int first = is_value ? 2 * d.num_key_heads * d.key_dim + head * size : GROUP_Y * size;
  vectors += vectors_at(d, GROUP_X);
  GLOBAL float* results = vectors + (is_value ? values_at(d) + head * size : GROUP_Y * KEY_SIZE);
  FOR_EACH(i, size) {
    float sum = 0.f;
    for (int back = 0; back < d.num_taps && step->sources[back] != kNothing; ++back) {
      const float input = source_of(d, projected, records, step->sources[back])[first + i];
      sum = fused(input, taps[(first + i + 1) * d.num_taps - 1 - back], sum);
    }
    results[i] = times_sigmoid(sum, sum);
    if (step->kept != kNothing) records[kept + first + i] = own[first + i];
  }
  if (is_value && THREAD == 0) {
    const float beta = own[d.betas_at + head], decay = own[d.decays_at + head];
    const float z = decay + step_biases[head], t = exponential(smaller(z, -z));
    vectors[factors_at(d) + 2 * head] = times_sigmoid(1.f, beta);
    vectors[factors_at(d) + 2 * head + 1] = exponential(rates[head] * (larger(z, 0.f) + log_ratio(t / (2.f + t))));
    if (step->kept != kNothing) {
      records[kept + d.betas_at + head] = beta;
      records[kept + d.decays_at + head] = decay;
    }
  }
  BARRIER;
  const float factor = factor_of(results, results, size, 1e-6f / (float)d.key_dim, lanes);
  const float weight = 1.f / (GROUP_Y < d.num_key_heads ? (float)d.key_dim : square_root((float)d.key_dim));
  FOR_EACH(i, is_value ? 0 : KEY_SIZE) results[i] = i < size ? results[i] * factor * weight : 0.f;
  BARRIER;
}

// The columns of a state are independent. A thread keeps one in its registers, and goes to memory only where the tree
// branches. A state lies as [key dimension][value head][column]. The work-groups are [sequence][range of columns].
KERNEL advance(GLOBAL const Batch* batch, const Delta d, GLOBAL const float* vectors, GLOBAL float* states,
               GLOBAL float* scratch_states, GLOBAL float* results) {
  const int num_columns = d.num_value_heads * d.value_dim, column = GROUP_Y * THREADS + THREAD;
  if (GROUP_X >= batch->num_sequences || column >= num_columns) return;
  const Sequence sequence = ((GLOBAL const Sequence*)((GLOBAL const int*)batch + batch->sequences_at))[GROUP_X];
  const int head = column / d.value_dim;
  const int key_head = d.has_tiled_heads ? head % d.num_key_heads : head / (d.num_value_heads / d.num_key_heads);
  GLOBAL float* own_state = states + (size_t)sequence.state * KEY_SIZE * num_columns + column;
  float state[KEY_SIZE];
  int held = kNothing;
  NO_UNROLL for (int index = sequence.first_step; index < sequence.end_step; ++index) {
    GLOBAL const Step* step = step_at(batch, index);
    const size_t from = sequence.first_scratch + step->from - 1, to = sequence.first_scratch + step->to - 1;
    if (step->from != held) {
      GLOBAL const float* source = step->from ? scratch_states + from * KEY_SIZE * num_columns + column : own_state;
      UNROLL for (int i = 0; i < KEY_SIZE; ++i, source += num_columns) state[i] = *source;
    }
    GLOBAL const float* own = vectors + vectors_at(d, index);
    GLOBAL const float4* query = (GLOBAL const float4*)(own + key_head * KEY_SIZE);
    GLOBAL const float4* key = query + d.num_key_heads * KEY_SIZE / 4;
    const float beta = own[factors_at(d) + 2 * head], keep = own[factors_at(d) + 2 * head + 1];
    float recalled[4] = {0.f, 0.f, 0.f, 0.f}, outputs[4] = {0.f, 0.f, 0.f, 0.f};
    UNROLL for (int i = 0; i < KEY_SIZE; i += 4) {
      const float4 k = key[i / 4];
      const float keys[4] = {k.x, k.y, k.z, k.w};
      UNROLL for (int j = 0; j < 4; ++j) recalled[j] = fused(state[i + j], keys[j], recalled[j]);
    }
    key += d.num_taps < 0;  // This adds 0, but makes the compiler read the key again instead of spilling it.
    const float change =
        (own[values_at(d) + column] - ((recalled[0] + recalled[1]) + (recalled[2] + recalled[3])) * keep) * beta;
    UNROLL for (int i = 0; i < KEY_SIZE; i += 4) {
      const float4 k = key[i / 4], q = query[i / 4];
      const float keys[4] = {k.x, k.y, k.z, k.w}, queries[4] = {q.x, q.y, q.z, q.w};
      UNROLL for (int j = 0; j < 4; ++j) {
        state[i + j] = fused(keys[j], change, state[i + j] * keep);
        outputs[j] = fused(state[i + j], queries[j], outputs[j]);
      }
    }
    if (step->sources[0] >= 0) {
      results[(size_t)step->sources[0] * padded(num_columns) + column] =
          (outputs[0] + outputs[1]) + (outputs[2] + outputs[3]);
    }
    held = step->to;
    const bool is_last = index + 1 == sequence.end_step;
    if (is_last ? held == 0 : step[1].from != held || step[1].to != held) {
      GLOBAL float* target = held ? scratch_states + to * KEY_SIZE * num_columns + column : own_state;
      UNROLL for (int i = 0; i < KEY_SIZE; ++i, target += num_columns)* target = state[i];
    }
  }
}
