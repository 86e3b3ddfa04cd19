// The feed-forward block, a gated network: down(activation(gate(x)) * up(x)).
#pragma once

#include "layers/workspace.h"

namespace specrace {

struct Mlp {
  Matrix gate, up, down;
  ActivationFunction activation = {};

  void check(int hidden_size) const {
    gate.require_shape(down.num_inputs, hidden_size);
    up.require_shape(down.num_inputs, hidden_size);
    down.require_shape(hidden_size, gate.num_outputs);
  }

  // Adds the block's output for norm(in) to `out`, which may be the same rows.
  void run(const RmsNorm& norm, Rows in, Rows out, Workspace& work) const {
    const size_t panel_floats = in.count * kBlock;
    const Inputs inputs = work.inputs_for({&gate, &up}, in, norm);
    const Activations gated{down.format, work.temporary[0].reserve(panel_floats * gate.num_panels()), in.count};
    work.parallel_for(gate.num_panels(), 2 * panel_floats,
                      [&](int panel, float* sums) { gate_panel(work.kernels, panel, inputs, gated, sums); });
    work.add_product(down, gated, out);
  }

  // A panel of `gate` and `up` yields exactly one block of `gated`, the inputs of `down`. `sums` is [2][row][32].
  void gate_panel(const Kernels& kernels, int panel, const Inputs& inputs, const Activations& gated,
                  float* sums) const {
    const int panel_floats = gated.num_rows * kBlock;
    gate.multiply(kernels, panel, inputs.of(gate), sums);
    up.multiply(kernels, panel, inputs.of(up), sums + panel_floats);
    kernels.activate(activation, sums, sums + panel_floats, panel_floats);
    for (int row = 0; row < gated.num_rows; ++row) {
      kernels.quantize_activations(sums + row * kBlock, panel, 1, gated, row);
    }
  }
};

}  // namespace specrace
