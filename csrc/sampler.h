// Whole-vocabulary steps of sampling, with the same bits on every machine. NumPy's exp, log and tie order vary.
//
// Tokens rank by value, then by lowest id. Logits may hold -infinity, for tokens that cannot be drawn.
// `scale` is 1 / temperature. A row with NaN, +infinity or no finite logit throws NonFiniteLogits.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace specrace {

struct NonFiniteLogits : std::runtime_error {
  NonFiniteLogits() : std::runtime_error("non-finite logits") {}
};

struct Candidates {
  std::vector<int> tokens;
  std::vector<float> chances;
};

class Sampler {
 public:
  using Row = std::span<const float>;
  explicit Sampler(const Kernels& kernels) : kernels_(kernels) {}

  void gumbel(uint64_t key, uint32_t position, std::span<float> noise) const;
  std::vector<float> gumbel_of(uint64_t key, uint32_t position, const std::vector<int>& tokens) const;

  // Up to `count` of the best tokens, best first. Those at -infinity are left out.
  std::vector<int> top(Row values, int count) const;

  // Sets to -infinity what top-k, then top-p, then min-p remove. They are off at 0, 1 and 0.
  void truncate(std::span<float> logits, float scale, int top_k, double top_p, float min_p) const;

  // The first `count` finishers of the race, which is greedy if `noise` is empty.
  // With a positive sharpness each gets a chance: softmax(sharpness * its score) over all tokens.
  // A race with noise can apply min-p on the way, which spares `truncate` its copy and its passes.
  Candidates race(Row logits, Row noise, float scale, int count, float sharpness, float min_p = 0) const;

  void softmax(Row logits, float scale, std::span<float> result) const;
  // The log-probability of token i is logits[i] minus this.
  double log_sum_exp(Row logits) const;

 private:
  float finite_peak(Row logits) const;
  void keep_nucleus(std::span<float> logits, float peak, float scale, double top_p) const;

  const Kernels& kernels_;
};

}  // namespace specrace
