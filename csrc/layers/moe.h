// The mixture of experts: a router sends each row to a few of many feed-forward networks.
//
// Rows are grouped by expert, so each expert is read once per call. A row adds its experts in the order of their ids,
// and the router breaks ties by id, so its result does not depend on the other rows.
#pragma once

#include "layers/mlp.h"

namespace specrace {

struct Moe {
  Matrix router;
  std::vector<Mlp> experts;
  int experts_per_token;
  bool renormalizes;                         // The weights are divided by their sum over the chosen experts.
  std::optional<Mlp> shared_expert = {};     // A shared expert takes every row.
  std::optional<Matrix> shared_gate = {};    // The sigmoid of its one output is the shared expert's weight.
  RmsNorm router_norm = {};                  // The router reads its input through this, in place of the block's norm.
  std::vector<float> expert_scales = {};     // If they are given, they multiply the weights.
  bool has_sigmoid_scores = false;           // Each score goes through a sigmoid, in place of the softmax.
  std::vector<float> selection_biases = {};  // They are added to the sigmoids for choosing, but not for weighting.

  void check(int hidden_size) const;
  // Adds the block's output for norm(in) to `out`, which may be the same rows.
  void run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const;
};

// Gemma 4 runs a dense network beside its experts. Each has a norm before and after it.
struct MlpBesideMoe {
  Mlp mlp;
  RmsNorm mlp_output_norm, moe_norm;
  Moe moe;
  RmsNorm moe_output_norm;

  void check(int hidden_size) const;
  // `norm` is the dense network's. `out` must be other rows than `in`.
  void run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const;
};

}  // namespace specrace
