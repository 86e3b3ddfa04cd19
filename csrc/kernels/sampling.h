// Passes over a whole vocabulary: the noise of a race, and the pieces of a softmax.

// Threefry-2x32 with 20 rounds (Salmon et al. 2011) is a counter-based generator. It turns (x, y) into 64 random bits.
INLINE void threefry(uint64_t key, U32& x, U32& y) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t low = uint32_t(key), high = uint32_t(key >> 32), keys[] = {low, high, low ^ high ^ 0x1bd11bda};
  x += keys[0];
  y += keys[1];
  UNROLL for (int round = 0; round < 20; ++round) {
    x += y;
    y = (y << kRotations[round % 8] | y >> (32 - kRotations[round % 8])) ^ x;
    if (round % 4 == 3) {
      const uint32_t injection = round / 4 + 1;
      x += keys[injection % 3];
      y += keys[(injection + 1) % 3] + injection;
    }
  }
}

// Returns Gumbel noise -log(e), where e is exponential with rate 1 and depends on (key, token, position) alone.
//
// Races are won by the smallest e, so those need fine resolution. One bit picks the lower or the upper half of the
// distribution. The other 62 give the distance to that half's end, which is never zero.
INLINE F32 gumbel_lanes(uint64_t key, uint32_t position, U32 tokens) {
  U32 x = tokens, y = splat_bits(position);
  threefry(key, x, y);
  const F32 fraction = (to_float((I32)(y >> 1)) + 0.5f) * 0x1p-31f;
  const F32 distance = (to_float((I32)x & 0x7fffffff) + fraction) * 0x1p-32f;  // in (0, 1/2]
  const F32 early = log_ratio(distance / (2 - distance));                      // -log(1 - distance)
  return -log((I32)x < 0 ? -log(distance) : early);
}

void gumbel(uint64_t key, uint32_t position, const int* tokens, int size, float* noise) {
  U32 lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for (int start = 0; start < size; start += kLanes) {
    U32 ids = lanes + start;
    for (int i = 0; tokens && i < smaller(kLanes, size - start); ++i) ids[i] = tokens[start + i];
    store_within(noise, start, size, gumbel_lanes(key, position, ids));
  }
}

float max_value(const float* values, int size) {
  F32 maxima[2] = {splat(-kInfinity), splat(-kInfinity)};
  I32 nan_lanes = {};
  for (int start = 0; start < size; start += 2 * kLanes) {
    UNROLL for (int v = 0; v < 2; ++v) {
      const F32 x = load_within(values, start + v * kLanes, size, -kInfinity);
      maxima[v] = larger(maxima[v], x);
      nan_lanes |= x != x;
    }
  }
  for (int i = 0; i < kLanes; ++i) {
    if (nan_lanes[i]) return __builtin_nanf("");
  }
  return largest_lane(larger(maxima[0], maxima[1]));
}

void race_scores(const float* logits, const float* noise, int size, float max_value, float scale, float cutoff,
                 float* result) {
  for (int start = 0; start < size; start += kLanes) {
    const F32 scaled = (load_within(logits, start, size, 0) - max_value) * scale;
    store_within(result, start, size,
                 scaled < cutoff ? splat(-kInfinity) : scaled + load_within(noise, start, size, 0));
  }
}

// Returns the sum of term(start) over a row's vectors. Float sums over short spans are added up as doubles, because a
// large vocabulary's tail would vanish in one float sum.
template <class Term>
INLINE double sum_row(int size, Term term) {
  constexpr int kSpan = 1024;
  double total = 0;
  for (int span = 0; span < size; span += kSpan) {
    LaneSum sum;
    for (int start = span; start < smaller(span + kSpan, size); start += kBlock) {
      UNROLL for (int v = 0; v < kBlockVectors; ++v) sum.parts[v] += term(start + v * kLanes);
    }
    total += sum.total();
  }
  return total;
}

double sum_exp(const float* values, int size, float max_value, float scale, float* terms) {
  return sum_row(size, [=](int start) __attribute__((always_inline)) {
    const F32 term = exp((load_within(values, start, size, -kInfinity) - max_value) * scale);
    if (terms) store_within(terms, start, size, term);
    return term;
  });
}

double sum_above(const float* values, int size, float cutoff) {
  return sum_row(size, [=](int start) __attribute__((always_inline)) {
    const F32 x = load_within(values, start, size, 0);
    return x > cutoff ? x : F32{};
  });
}

int next_between(const float* values, int start, int size, float low, float high) {
  constexpr int kSpan = 64;
  const auto is_between = [=](int index) { return (values[index] > low) & (values[index] <= high); };
  if (start < size && is_between(start)) return start;
  for (; start + kSpan <= size; start += kSpan) {
    int found = 0;
    NO_UNROLL for (int i = 0; i < kSpan; ++i) found |= is_between(start + i);
    if (found) break;
  }
  while (start < size && !is_between(start)) ++start;
  return start;
}

float log_of(float x) { return log(splat(x))[0]; }
