// The gated delta block (Yang et al. 2024), which Qwen3.5 has in place of most of its attention.
//
// Queries, keys and values go through a short causal convolution. Each value head then updates its state S, a matrix
// of [key dimension][value dimension]:
//   S = decay * S;  S += key * (beta * (value - key S));  result = query S
#pragma once

#include "layers/recurrence.h"

namespace specrace {

constexpr int kMaxDeltaHeadSize = 512;

struct GatedDelta {
  Matrix qkv, beta, decay, gate, output;
  Convolution convolution;  // Its channels are the outputs of qkv.
  // For each value head, the decay is exp(rate * softplus(its output of `decay` + step bias)). Rates are negative.
  std::vector<float> decay_rates, step_biases;
  RmsNorm output_norm;  // The norm applies to each value head, before the gate.
  int num_key_heads;
  bool has_tiled_heads;  // Value head h uses key head h % num_key_heads. Otherwise neighbours share a key head.

  // The decoder has these set.
  int key_dim = 0, value_dim = 0;
  Recurrence recurrence = {};
  RmsNorm query_norm = {}, key_norm = {};

  void prepare(int hidden_size, CacheLayout& layout);
  void run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const;

 private:
  // A token's record is its outputs of qkv, its betas and its decays. In a projected row, the gate follows them.
  int num_value_heads() const { return beta.num_outputs; }
  int betas_at() const { return padded(qkv.num_outputs); }
  int decays_at() const { return betas_at() + padded(num_value_heads()); }
  int record_size() const { return decays_at() + padded(num_value_heads()); }

  struct Pass;  // One call's buffers, and its three jobs.
};

}  // namespace specrace
