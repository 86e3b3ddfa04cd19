// The steps of sampling that read a whole row of logits. Unlike NumPy's, they give the same bits on every machine.
//
// Tokens rank by value, then by lowest id. Logits may hold -infinity, for tokens that cannot be drawn.
// `scale` is 1 / temperature. A row with NaN, +infinity or no finite logit throws NonFiniteLogits.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/kernels.h"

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

  // Returns up to `count` of the best tokens, best first. Those at -infinity are left out.
  std::vector<int> best_tokens(Row values, int count) const;

  // Sets to -infinity what top-k, then top-p, then min-p remove. They are off at 0, 1 and 0.
  void truncate(std::span<float> logits, float scale, int top_k, double top_p, float min_p) const;

  // Returns the first `count` tokens to finish the race (Gumbel-top-k), which is greedy if `noise` is empty.
  // If `inverse_temperature` is positive, each gets its chance under softmax(inverse_temperature * score).
  // A race with noise can apply min-p on the way, which saves the copy and the passes of `truncate`.
  Candidates race(Row logits, Row noise, float scale, int count, float inverse_temperature, float min_p = 0) const;

  void softmax(Row logits, float scale, std::span<float> result) const;
  // The log-probability of token i is logits[i] minus this.
  double log_sum_exp(Row logits) const;

 private:
  float finite_max(Row logits) const;
  void apply_top_p(std::span<float> logits, float max_value, float scale, double top_p) const;

  const Kernels& kernels_;
};

}  // namespace specrace
