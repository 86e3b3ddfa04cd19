// The inputs of quantised weights: blocks of 8-bit values with one scale.

// All quantised formats take their inputs in this form, so matrices that share inputs may differ in format.
struct Int8Input {
  int8_t values[kBlock];
  float scale;
  float scaled_sums[3];  // The scale times the sums of all the values, of their first half, and of their second half.
  // Quants are unsigned, so a product must take off zero * sum. For the commonest zeros that is ready here, and an
  // integer sum that starts from it needs no correction. See `zero_term`.
  uint32_t halves_times_32[2], whole_times_16, whole_times_128;
};

// The sums of the first two and the last two values of some quads, which a narrow lane keeps apart.
struct PairSums {
  int32_t first, last;
};

// Sums 16 values within 64-bit words, which is far quicker than what compilers make of a loop.
INLINE PairSums sum_pairs(const int8_t* values) {
  constexpr uint64_t kEvenBytes = 0x00ff00ff00ff00ff, kSigns = 0x8080808080808080;
  const uint64_t a = load<uint64_t>(values) ^ kSigns, b = load<uint64_t>(values + 8) ^ kSigns;  // The flip adds 128.
  const uint64_t sums = (a & kEvenBytes) + (a >> 8 & kEvenBytes) + (b & kEvenBytes) + (b >> 8 & kEvenBytes);
  const uint32_t folded = uint32_t(sums + (sums >> 32));
  return {int32_t(folded & 0xffff) - 8 * 128, int32_t(folded >> 16) - 8 * 128};
}

// Returns -zero * sum as one lane of `dot_small`.
INLINE uint32_t zero_term(int zero, PairSums sums) {
  if (!kHasNarrowSums) return -zero * (sums.first + sums.last);
  return uint16_t(-zero * sums.first) | uint32_t(-zero * sums.last) << 16;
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

  const PairSums pairs[2] = {sum_pairs(rounded), sum_pairs(rounded + kBlock / 2)};
  const int32_t first = pairs[0].first + pairs[0].last, second = pairs[1].first + pairs[1].last;
  input.scaled_sums[0] = input.scale * float(first + second);
  input.scaled_sums[1] = input.scale * float(first);
  input.scaled_sums[2] = input.scale * float(second);
  for (int half = 0; half < 2; ++half) input.halves_times_32[half] = zero_term(32, pairs[half]);
  input.whole_times_16 = zero_term(16, {pairs[0].first + pairs[1].first, pairs[0].last + pairs[1].last});
  input.whole_times_128 = -128 * (first + second);
}
