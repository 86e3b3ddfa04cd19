// The inputs of products. They lie as [row][block of 32], as floats for float weights and as bytes for quantised ones.

typedef struct {
  uint4 quads[2];
  float4 scales;  // The step, and the step times the sums of all the bytes, of their first half, and of the second.
} QuantizedBlock;

// Writes one block in each form whose pointer is not null.
FUNCTION void write_inputs(const float* values, GLOBAL float* floats, GLOBAL QuantizedBlock* quants, size_t block) {
  if (floats) {
    UNROLL for (int i = 0; i < 32; ++i) floats[block * 32 + i] = values[i];
  }
  if (!quants) return;
  uint top_bits = 0;  // Magnitudes compare as integers, with NaN on top, so a NaN reaches the step.
  UNROLL for (int i = 0; i < 32; ++i) top_bits = max(top_bits, as_uint(values[i]) & 0x7fffffff);
  const float top = as_float(top_bits), inverse = top > 1e-30f ? 127.f / top : 0.f, step = top * (1.f / 127);
  int sums[2] = {0, 0};
  UNROLL for (int quad = 0; quad < 8; ++quad) {
    uint bytes = 0;
    UNROLL for (int i = 0; i < 4; ++i) bytes |= (as_uint(values[4 * quad + i] * inverse + ROUNDER) & 255) << 8 * i;
    if (top == INFINITY) bytes = 0;  // That is the low byte of the NaN that a CPU gets here.
    sums[quad / 4] = dot_quads(bytes, 0x01010101, sums[quad / 4]);
    ((GLOBAL uint*)(quants + block))[quad] = bytes;
  }
  GLOBAL float* scales = (GLOBAL float*)&quants[block].scales;
  scales[0] = step;
  scales[1] = step * (float)(sums[0] + sums[1]);
  scales[2] = step * (float)sums[0];
  scales[3] = step * (float)sums[1];
}

FUNCTION void write_local_inputs(LOCAL const float* values, GLOBAL float* floats, GLOBAL QuantizedBlock* quants,
                                 size_t block) {
  float own[32];
  UNROLL for (int i = 0; i < 32; ++i) own[i] = values[i];
  write_inputs(own, floats, quants, block);
}
