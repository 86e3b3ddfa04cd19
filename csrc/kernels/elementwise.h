// The element-wise operations between a layer's matrix products.

void rms_norm(const float* values, const float* weight, int size, float epsilon, float* result) {
  LaneSum squares;
  for (int start = 0; start < size; start += kBlock) {
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      const F32 x = load_within(values, start + v * kLanes, size, 0);
      squares.parts[v] = fma(x, x, squares.parts[v]);
    }
  }
  const float scale = 1 / __builtin_sqrtf(squares.total() / size + epsilon);
  for (int i = 0; i < size; ++i) result[i] = values[i] * scale * weight[i];
}

INLINE F32 times_sigmoid(F32 factor, F32 x) { return factor / (1 + exp(-x)); }

void activate(const ActivationFunction& activation, float* gates, const float* ups, int size) {
  const auto [linear, cubic, limit, up_offset] = activation;
  const bool is_silu = linear == 1 && cubic == 0 && limit == kInfinity && up_offset == 0;
  for (int i = 0; i < size; i += kLanes) {
    F32 gate = load<F32>(gates + i), up = load<F32>(ups + i), argument = gate;
    if (!is_silu) {
      gate = smaller(gate, splat(limit));
      up = larger(smaller(up, splat(limit)), splat(-limit)) + up_offset;
      argument = gate * fma(gate * cubic, gate, splat(linear));
    }
    store(gates + i, times_sigmoid(gate, argument) * up);
  }
}

void sigmoid_gate(float* values, const float* gates, int size) {
  for (int i = 0; i < size; i += kLanes) {
    store_within(values, i, size, times_sigmoid(load_within(values, i, size, 0), load_within(gates, i, size, 0)));
  }
}

void add_scaled(float* totals, const float* values, int size, float scale) {
  for (int i = 0; i < size; i += kLanes) {
    store(totals + i, fma(load<F32>(values + i), splat(scale), load<F32>(totals + i)));
  }
}

// cap * tanh(x / cap) equals cap - 2 * cap * sigmoid(-2 * x / cap).
void scale_logits(float* logits, int size, float scale, float cap) {
  for (int i = 0; i < size; i += kLanes) {
    const F32 logit = load<F32>(logits + i) * scale;
    store(logits + i, cap > 0 ? cap - times_sigmoid(splat(2 * cap), logit * (-2 / cap)) : logit);
  }
}

float softmax_terms(const float* values, int size, float* terms) {
  F32 maxima = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) maxima = larger(maxima, load_within(values, i, size, -kInfinity));
  const float max_value = largest_lane(maxima);
  LaneSum sum;
  for (int start = 0; start < size; start += kBlock) {
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      const F32 term = exp_without_cap(load_within(values, start + v * kLanes, size, -kInfinity) - max_value);
      store_within(terms, start + v * kLanes, size, term);
      sum.parts[v] += term;
    }
  }
  return sum.total();
}

void convolve(const ConvolutionTaps& taps, int first, int size, const float* gates, float* result) {
  for (int i = 0; i < padded(size); i += kLanes) {
    F32 sum = {};
    for (int tap = 0; tap < taps.count; ++tap) {
      const F32 input = load_within(taps.inputs[tap] + first, i, size, 0);
      sum = fma(input, load_within(taps.weights[tap] + first, i, size, 0), sum);
    }
    store(result + i, gates ? load_within(gates, i, size, 0) * sum : times_sigmoid(sum, sum));
  }
}

// In the rotary position embedding, dimension i turns together with dimension i + rotary_dim / 2.
void apply_rope(float* head, const float* angles, int rotary_dim, int head_dim, float scale) {
  const int half = rotary_dim / 2;
  const float *cosines = angles, *sines = angles + half;
  for (int i = 0; i < half; ++i) {
    const float x = head[i], y = head[i + half];
    head[i] = (x * cosines[i] - y * sines[i]) * scale;
    head[i + half] = (y * cosines[i] + x * sines[i]) * scale;
  }
  for (int i = rotary_dim; i < head_dim; ++i) head[i] *= scale;
}
