#include "layers/sampler.h"

#include <algorithm>
#include <cmath>

#include "runtime/cpu.h"
#include "runtime/require.h"

namespace specrace {

constexpr float kMasked = -INFINITY;

static void require_scale(float scale) {
  require(scale > 0 && std::isnormal(scale), "scale must be positive and finite");
}

static auto ranking(Sampler::Row values) {
  return [values](int a, int b) { return values[a] > values[b] || (values[a] == values[b] && a < b); };
}

// Masks every token that ranks after `last`.
static void mask_after(std::span<float> logits, int last) {
  const float cutoff = logits[last];
  for (float& logit : logits.first(last)) logit = logit < cutoff ? kMasked : logit;
  for (float& logit : logits.subspan(last + 1)) logit = logit <= cutoff ? kMasked : logit;
}

static std::span<float> work_row(size_t size) {
  thread_local std::vector<float> row;
  if (row.size() < size) row.resize(size);
  return {row.data(), size};
}

float Sampler::finite_max(Row logits) const {
  const float max_value = kernels_.max_value(logits.data(), int(logits.size()));
  if (!std::isfinite(max_value)) throw NonFiniteLogits();
  return max_value;
}

void Sampler::gumbel(uint64_t key, uint32_t position, std::span<float> noise) const {
  const FlushDenormals flush;
  kernels_.gumbel(key, position, nullptr, int(noise.size()), noise.data());
}

std::vector<float> Sampler::gumbel_of(uint64_t key, uint32_t position, const std::vector<int>& tokens) const {
  const FlushDenormals flush;
  std::vector<float> noise(tokens.size());
  kernels_.gumbel(key, position, tokens.data(), int(tokens.size()), noise.data());
  return noise;
}

// A single pass collects the values above a cutoff, which rises whenever twice `count` have come in.
std::vector<int> Sampler::best_tokens(Row values, int count) const {
  require(count > 0, "count must be positive");
  const FlushDenormals flush;
  const int size = int(values.size());
  std::vector<int> best;
  float cutoff = kMasked;
  for (int token = 0; (token = kernels_.next_between(values.data(), token, size, cutoff, INFINITY)) < size; ++token) {
    best.push_back(token);
    if (best.size() == 2 * size_t(count)) {
      std::nth_element(best.begin(), best.begin() + count - 1, best.end(), ranking(values));
      best.resize(count);
      cutoff = values[best.back()];
    }
  }
  std::sort(best.begin(), best.end(), ranking(values));
  best.resize(std::min<size_t>(best.size(), count));
  return best;
}

// Keeps the best tokens until they hold top_p of the mass. Bisection finds the narrow band of weights in which that
// happens, so only the band is sorted.
void Sampler::apply_top_p(std::span<float> logits, float max_value, float scale, double top_p) const {
  constexpr int kFewTokens = 256;
  const int size = int(logits.size());
  float* weights = work_row(size).data();
  const double total = kernels_.sum_exp(logits.data(), size, max_value, scale, weights), wanted = top_p * total;

  // The tokens above `high` hold too little mass. Those below `low` are together too light to be needed.
  float low = float(total * (1 - top_p) / size / 2), high = 1;
  double mass_above_low = total, mass_above_high = 0;
  while (mass_above_low - mass_above_high > double(kFewTokens) * low) {
    const float middle = std::sqrt(low * high);
    if (middle <= low || middle >= high) break;  // The band is one large tie.
    if (const double mass = kernels_.sum_above(weights, size, middle); mass < wanted) {
      high = middle;
      mass_above_high = mass;
    } else {
      low = middle;
      mass_above_low = mass;
    }
  }
  std::vector<int> tokens;
  for (int token = 0; (token = kernels_.next_between(weights, token, size, low, high)) < size; ++token) {
    tokens.push_back(token);
  }
  double missing = wanted - mass_above_high;
  if (tokens.empty()) return;  // Then top_p is within rounding of 1.

  std::sort(tokens.begin(), tokens.end(), ranking(logits));
  auto last = tokens.begin();
  while (last + 1 != tokens.end() && (missing -= weights[*last]) > 0) ++last;
  mask_after(logits, *last);
}

void Sampler::truncate(std::span<float> logits, float scale, int top_k, double top_p, float min_p) const {
  require_scale(scale);
  require(top_k >= 0 && top_p > 0 && min_p >= 0 && min_p <= 1, "truncation settings are out of range");
  const FlushDenormals flush;
  const float max_value = finite_max(logits);
  if (top_k > 0 && size_t(top_k) < logits.size()) mask_after(logits, best_tokens(logits, top_k).back());
  if (top_p < 1) apply_top_p(logits, max_value, scale, std::max(top_p, 1e-30));
  if (min_p > 0) {
    const float cutoff = kernels_.log(min_p);
    for (float& logit : logits) logit = (logit - max_value) * scale < cutoff ? kMasked : logit;
  }
}

Candidates Sampler::race(Row logits, Row noise, float scale, int count, float inverse_temperature, float min_p) const {
  require_scale(scale);
  require(noise.empty() || noise.size() >= logits.size(), "each token needs its noise");
  require(min_p == 0 || (min_p > 0 && min_p <= 1 && !noise.empty()), "min-p must be in range, and needs noise");
  const FlushDenormals flush;
  const int size = int(logits.size());
  const float max_value = finite_max(logits);
  Row scores = logits;
  if (!noise.empty()) {
    const std::span<float> noisy = work_row(size);
    const float cutoff = min_p > 0 ? kernels_.log(min_p) : kMasked;
    kernels_.race_scores(logits.data(), noise.data(), size, max_value, scale, cutoff, noisy.data());
    scores = noisy;
  }
  Candidates candidates{best_tokens(scores, count), {}};
  if (candidates.tokens.empty()) throw NonFiniteLogits();
  if (inverse_temperature > 0) {
    const float best = scores[candidates.tokens[0]];
    const double total = kernels_.sum_exp(scores.data(), size, best, inverse_temperature, nullptr);
    for (const int token : candidates.tokens) {
      const double weight = kernels_.sum_exp(&scores[token], 1, best, inverse_temperature, nullptr);
      candidates.chances.push_back(float(weight / total));
    }
  }
  return candidates;
}

void Sampler::softmax(Row logits, float scale, std::span<float> result) const {
  require_scale(scale);
  require(result.size() == logits.size(), "the result has the wrong size");
  const FlushDenormals flush;
  const double total = kernels_.sum_exp(logits.data(), int(logits.size()), finite_max(logits), scale, result.data());
  for (float& weight : result) weight *= float(1 / total);
}

double Sampler::log_sum_exp(Row logits) const {
  const FlushDenormals flush;
  const float max_value = finite_max(logits);
  return double(max_value) +
         kernels_.log(float(kernels_.sum_exp(logits.data(), int(logits.size()), max_value, 1, nullptr)));
}

}  // namespace specrace
