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
    const Inputs inputs = work.inputs_for({&gate, &up}, in, norm);
    const Activations gated{down.format, work.temporary[0].reserve(size_t(in.count) * padded(gate.num_outputs)),
                            in.count};
    const Job job{"gate and up", gate.num_panels(), 2 * product_work(gate, in.count), 2 * kBlock};
    work.for_each_tile(job, in.count,
                       [&](Tile tile, float* sums) { gate_tile(work.kernels, tile, inputs, gated, sums); });
    work.add_product(down, gated, out);
  }

  // A panel of `gate` and `up` yields exactly one block of `gated`, the inputs of `down`. `sums` is [2][row][32].
  void gate_tile(const Kernels& kernels, Tile tile, const Inputs& inputs, const Activations& gated, float* sums) const {
    const int panel_floats = tile.num_rows * kBlock;
    gate.multiply(kernels, tile.panel, tile.of(inputs.of(gate)), sums);
    up.multiply(kernels, tile.panel, tile.of(inputs.of(up)), sums + panel_floats);
    kernels.activate(activation, sums, sums + panel_floats, panel_floats);
    for (int row = 0; row < tile.num_rows; ++row) {
      kernels.quantize_activations(sums + row * kBlock, tile.panel, 1, gated, tile.first_row + row);
    }
  }
};

}  // namespace specrace
