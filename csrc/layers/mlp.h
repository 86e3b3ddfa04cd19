// The feed-forward block, a SwiGLU network: down(silu(gate(x)) * up(x)).
#pragma once

#include "layers/workspace.h"

namespace specrace {

struct Mlp {
  Matrix gate, up, down;

  void check(int hidden_size) const {
    gate.require_shape(down.num_inputs, hidden_size);
    up.require_shape(down.num_inputs, hidden_size);
    down.require_shape(hidden_size, gate.num_outputs);
    require(take_same_activations(up.format, gate.format), "gate and up must take the same form of activations");
  }

  // Adds the block's output for norm(in) to `out`, which may be the same rows.
  void run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const {
    if (in.count == 0) return;
    const int panel_floats = in.count * kBlock;
    const Activations inputs = work.inputs_for(gate, in, norm);
    const Activations gated{down.format, work.temporary[0].reserve(size_t(panel_floats) * gate.num_panels()), in.count};
    // A panel of `gate` and `up` yields exactly one block of the inputs of `down`.
    work.parallel_for(gate.num_panels(), 2 * panel_floats, [&](int panel, float* sums) {
      gate.multiply(work.kernels, panel, inputs, sums);
      up.multiply(work.kernels, panel, inputs, sums + panel_floats);
      work.kernels.swiglu(sums, sums + panel_floats, panel_floats);
      for (int row = 0; row < in.count; ++row)
        work.kernels.quantize_activations(sums + row * kBlock, panel, 1, gated, row);
    });
    work.add_product(down, gated, out);
  }
};

}  // namespace specrace
