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

void swiglu(float* gates, const float* ups, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const F32 gate = load<F32>(gates + i);
    store(gates + i, gate / (1 + exp(-gate)) * load<F32>(ups + i));
  }
}

// In the rotary position embedding, dimension i turns together with dimension i + head_dim / 2.
void apply_rope(float* head, const float* angles, int head_dim, float scale) {
  const int half = head_dim / 2;
  const float *cosines = angles, *sines = angles + half;
  for (int i = 0; i < half; ++i) {
    const float x = head[i], y = head[i + half];
    head[i] = (x * cosines[i] - y * sines[i]) * scale;
    head[i + half] = (y * cosines[i] + x * sines[i]) * scale;
  }
}
