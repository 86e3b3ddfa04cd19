// The gated delta block (Yang et al. 2024), which Qwen3.5 has in place of most of its attention.
//
// Queries, keys and values go through a short causal convolution. Each value head then updates its state S, a matrix
// of [key dimension][value dimension]:
//   S = decay * S;  S += key * (beta * (value - key S));  result = query S
// cache/recurrent_state.h says how the states follow a tree.
#pragma once

#include "cache/batch.h"
#include "layers/workspace.h"

namespace specrace {

constexpr int kMaxConvolutionTaps = 8, kMaxDeltaHeadSize = 512;

struct GatedDelta {
  Matrix qkv, beta, decay, gate, output;
  std::vector<std::vector<float>> convolution;  // [tap][output of qkv], with the oldest tap first
  // For each value head, the decay is exp(rate * softplus(its output of `decay` + step bias)). Rates are negative.
  std::vector<float> decay_rates, step_biases;
  RmsNorm output_norm;  // The norm applies to each value head, before the gate.
  int num_key_heads;
  bool has_tiled_heads;  // Value head h uses key head h % num_key_heads. Otherwise neighbours share a key head.

  // The decoder has these set.
  int key_dim = 0, value_dim = 0;
  size_t state_offset = 0, record_offset = 0;
  RmsNorm query_norm = {}, key_norm = {};

  // Checks the block, and finds its place in the cache.
  void prepare(int hidden_size, CacheLayout& layout);

  // Takes in norm(in), which has a row for each token of the batch. Adds the block's output to `out`, which is `in` or
  // a subset of it.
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
