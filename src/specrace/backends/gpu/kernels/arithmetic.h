// The functions of docs/arithmetic.md. The drivers' own exp and log round as they please, so none of those is used.

#define ROUNDER 0x1.8p23f  // Adding this leaves the nearest integer in a float's low bits.
#define ROUNDER_BITS 0x4b400000
#define LN2_HIGH 0x1.63p-1f
#define LN2_LOW -0x1.bd0106p-13f

// `larger` and `smaller` keep a NaN in their first argument.
FUNCTION float larger(float a, float b) { return b > a ? b : a; }
FUNCTION float smaller(float a, float b) { return b < a ? b : a; }
FUNCTION int blocks_for(int size) { return (size + 31) / 32; }
FUNCTION int padded(int size) { return blocks_for(size) * 32; }

FUNCTION float exponential(float uncapped) {
  const float x = smaller(uncapped, 88.f), shifted = fused(x, 0x1.715476p0f, ROUNDER), exponent = shifted - ROUNDER;
  const float rest = fused(exponent, -LN2_LOW, fused(exponent, -LN2_HIGH, x));
  float series = fused(1.f / 5040, rest, 1.f / 720);
  series = fused(fused(fused(series, rest, 1.f / 120), rest, 1.f / 24), rest, 1.f / 6);
  series = fused(fused(fused(series, rest, 1.f / 2), rest, 1.f), rest, 1.f);
  return x < -87.f ? 0.f : series * as_float((as_uint(shifted) + 127) << 23);
}

// Returns log((1 + s) / (1 - s)) for |s| <= 1/3.
FUNCTION float log_ratio(float s) {
  const float square = s * s;
  float series = fused(fused(fused(2.f / 15, square, 2.f / 13), square, 2.f / 11), square, 2.f / 9);
  series = fused(fused(fused(fused(series, square, 2.f / 7), square, 2.f / 5), square, 2.f / 3), square, 2.f);
  return series * s;
}

FUNCTION float logarithm(float x) {
  const int exponent = (int)(as_uint(x) - 0x3f3504f3) >> 23;
  const float mantissa = as_float(as_uint(x) - ((uint)exponent << 23));
  const float near_one = log_ratio((mantissa - 1.f) / (mantissa + 1.f));
  return fused((float)exponent, LN2_HIGH, fused((float)exponent, LN2_LOW, near_one));
}

FUNCTION float times_sigmoid(float factor, float x) { return factor / (1.f + exponential(-x)); }

FUNCTION float round_to_bf16(float value) {
  const uint bits = as_uint(value);
  return value != value ? value : as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

typedef struct {
  float linear, cubic, limit, up_offset;
} Activation;

FUNCTION float activate(const Activation a, float gate, float up) {
  if (a.linear == 1.f && a.cubic == 0.f && a.limit == INFINITY && a.up_offset == 0.f) {
    return times_sigmoid(gate, gate) * up;
  }
  const float g = smaller(gate, a.limit), u = larger(smaller(up, a.limit), -a.limit) + a.up_offset;
  return times_sigmoid(g, g * fused(g * a.cubic, g, a.linear)) * u;
}

// A sum has 32 lanes. A thread fills each, and after a barrier any thread may fold them.
FUNCTION float fold(LOCAL const float* lanes) {
  float sums[16];
  UNROLL for (int i = 0; i < 16; ++i) sums[i] = lanes[i] + lanes[i + 16];
  UNROLL for (int i = 0; i < 8; ++i) sums[i] += sums[i + 8];
  UNROLL for (int i = 0; i < 4; ++i) sums[i] += sums[i + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

FUNCTION float largest_lane(LOCAL const float* lanes) {
  float largest = lanes[0];
  UNROLL for (int i = 1; i < 32; ++i) largest = larger(largest, lanes[i]);
  return largest;
}

FUNCTION float lane_of_squares(GLOBAL const float* values, int size, int lane) {
  float sum = 0.f;
  UNROLL_16 for (int i = lane; i < size; i += 32) sum = fused(values[i], values[i], sum);
  return sum;
}

FUNCTION float norm_factor(LOCAL const float* squares, int size, float epsilon) {
  return 1.f / square_root(fold(squares) / (float)size + epsilon);
}

// A whole work-group calls this to get the factor of an RMS norm. `lanes` is in use until its next barrier.
FUNCTION float factor_of(GLOBAL const float* values, GLOBAL const float* norm, int size, float epsilon,
                         LOCAL float* lanes) {
  if (THREAD < 32) lanes[THREAD] = norm ? lane_of_squares(values, size, THREAD) : 1.f;
  BARRIER;
  return norm_factor(lanes, size, epsilon);
}

// A null pointer stands for a norm that the model lacks.
FUNCTION float normed(GLOBAL const float* values, GLOBAL const float* norm, float factor, int i) {
  return norm ? values[i] * factor * norm[i] : values[i];
}
