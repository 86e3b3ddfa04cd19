// exp, log and sums are built here from operations that IEEE 754 fixes, because each libm rounds in its own way.

constexpr int kBlockVectors = kBlock / kLanes;
constexpr float kInfinity = __builtin_inff();

// Adding this pushes the fraction out of a float, which leaves the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

// ln 2 is split in two parts. The first has few bits, so its product with an exponent is exact.
constexpr float kLn2High = 0x1.63p-1f, kLn2Low = -0x1.bd0106p-13f;

INLINE F32 nearest_integer(F32 x) { return x + kRounder - kRounder; }

// x must be at most 88. It returns zero below -87, where the result would be denormal.
INLINE F32 exp_without_cap(F32 x) {
  const F32 shifted = fma(x, splat(0x1.715476p0f), splat(kRounder));
  const F32 exponent = shifted - kRounder;
  const F32 rest = fma(exponent, splat(-kLn2Low), fma(exponent, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  F32 series = splat(1.f / 5040);
  UNROLL for (int i = 0; i < 7; ++i) series = fma(series, rest, splat(kTaylor[i]));
  const F32 power_of_two = (F32)(((U32)shifted + 127) << 23);
  return x < -87 ? F32{} : series * power_of_two;
}

INLINE F32 exp(F32 x) { return exp_without_cap(smaller(x, splat(88))); }

// Returns log((1 + s) / (1 - s)) for |s| <= 1/3. It is accurate in relative terms however small s is.
INLINE F32 log_ratio(F32 s) {
  const F32 square = s * s;
  F32 series = splat(2.f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) series = fma(series, square, splat(2.f / n));
  return series * s;
}

// x must be positive and normal.
INLINE F32 log(F32 x) {
  const I32 exponent = (I32)((U32)x - 0x3f3504f3) >> 23;  // The mantissa is then within a factor sqrt(2) of 1.
  const F32 mantissa = (F32)((U32)x - ((U32)exponent << 23));
  const F32 near_one = log_ratio((mantissa - 1) / (mantissa + 1));
  return fma(to_float(exponent), splat(kLn2High), fma(to_float(exponent), splat(kLn2Low), near_one));
}

// A sum runs over 32 lanes on every instruction set. Term i goes to lane i % 32, and the lanes then fold in halves.
struct LaneSum {
  F32 parts[kBlockVectors] = {};

  INLINE float total() const {
    float lanes[kBlock];
    __builtin_memcpy(lanes, parts, sizeof lanes);
    UNROLL for (int half = kBlock / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }
};

INLINE float largest_lane(F32 values) {
  float largest = values[0];
  UNROLL for (int i = 1; i < kLanes; ++i) largest = larger(largest, values[i]);
  return largest;
}

// Returns the vector at `start` in an array of any size. Lanes past the end hold `padding`.
INLINE F32 load_within(const float* values, int start, int size, float padding) {
  if (start + kLanes <= size) return load<F32>(values + start);
  F32 vector = splat(padding);
  for (int i = start; i < size; ++i) vector[i - start] = values[i];
  return vector;
}

INLINE void store_within(float* values, int start, int size, F32 vector) {
  if (start + kLanes <= size) return store(values + start, vector);
  for (int i = start; i < size; ++i) values[i] = vector[i - start];
}
