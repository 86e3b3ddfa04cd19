// The inputs of quantised weights: blocks of 8-bit values with one scale.

// All quantised formats take their inputs in this form, so matrices that share inputs may differ in format.
struct Int8Input {
  int8_t values[kBlock];
  float scale;
  float sums[3];  // These sum all the values, their first half, and their second half.
  // Quants are unsigned, so a product must take off zero * sum. For the commonest zeros that is ready here, and an
  // integer sum that starts from it needs no correction. See `zero_term`.
  uint32_t halves_times_32[2], whole_times_16, whole_times_128;
};

// Returns -zero * sum as one lane of `dot_nibbles`. The sum comes in two parts, as a narrow lane keeps them apart.
INLINE uint32_t zero_term(int zero, int32_t first_pairs, int32_t last_pairs) {
  if (!kHasNarrowSums) return -zero * (first_pairs + last_pairs);
  return uint16_t(-zero * first_pairs) | uint32_t(-zero * last_pairs) << 16;
}

INLINE void quantize_to_int8(const float* values, Int8Input& input) {
  // Magnitudes compare as integers, with NaN on top, so a NaN reaches the scale and is not lost.
  int32_t max_bits = 0;
  for (int k = 0; k < kBlock; ++k) max_bits = larger(max_bits, load<int32_t>(values + k) & 0x7fffffff);
  const float largest = bits_as<float>(max_bits);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  int8_t rounded[kBlock];
  for (int k = 0; k < kBlock; ++k) rounded[k] = int8_t(bits_as<uint32_t>(values[k] * inverse + kRounder));
  __builtin_memcpy(input.values, rounded, kBlock);
  input.scale = largest * (1.f / 127);

  // These sum each half's first and last two values of every quad.
  int32_t pairs[2][2] = {};
  for (int k = 0; k < kBlock; k += 2) pairs[k / 16][k / 2 % 2] += rounded[k] + rounded[k + 1];
  const int32_t first = pairs[0][0] + pairs[0][1], second = pairs[1][0] + pairs[1][1];
  input.sums[0] = float(first + second);
  input.sums[1] = float(first);
  input.sums[2] = float(second);
  for (int half = 0; half < 2; ++half) input.halves_times_32[half] = zero_term(32, pairs[half][0], pairs[half][1]);
  input.whole_times_16 = zero_term(16, pairs[0][0] + pairs[1][0], pairs[0][1] + pairs[1][1]);
  input.whole_times_128 = -128 * (first + second);
}
