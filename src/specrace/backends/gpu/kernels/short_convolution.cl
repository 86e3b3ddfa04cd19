// The gated short convolution. A row of the projection has a token's inner gates, its outer gates and its values, and
// its record in the cache has the inner gates times the values.

FUNCTION float recorded(GLOBAL const float* projected, int stride, int size, GLOBAL const float* records, int source,
                        int channel) {
  if (source < 0) return records[(size_t)(kNothing - 1 - source) * padded(size) + channel];
  GLOBAL const float* row = projected + (size_t)source * stride;
  return row[channel] * row[2 * size + channel];
}

// The work-groups are [step][range of channels]. `taps` lie as [channel][tap], the oldest tap first.
KERNEL gated_convolution(GLOBAL const Batch* batch, GLOBAL const float* projected, int stride, int size,
                         GLOBAL float* records, GLOBAL const float* taps, int num_taps, GLOBAL float* results) {
  const int channel = GROUP_Y * THREADS + THREAD;
  if (GROUP_X >= batch->num_steps || channel >= size) return;
  GLOBAL const Step* step = (GLOBAL const Step*)((GLOBAL const int*)batch + batch->steps_at) + GROUP_X;
  const int row = step->sources[0];
  if (row < 0) return;  // Only a state needs the steps of old tokens.
  float sum = 0.f;
  for (int back = 0; back < num_taps && step->sources[back] != kNothing; ++back) {
    const float input = recorded(projected, stride, size, records, step->sources[back], channel);
    sum = fused(input, taps[(channel + 1) * num_taps - 1 - back], sum);
    if (back == 0 && step->kept != kNothing) records[(size_t)step->kept * padded(size) + channel] = input;
  }
  results[(size_t)row * padded(size) + channel] = projected[(size_t)row * stride + size + channel] * sum;
}
