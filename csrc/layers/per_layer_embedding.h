// The per-layer embeddings of Gemma 4's E models: each token brings a short vector for each layer.
#pragma once

#include <cmath>

#include "cache/batch.h"
#include "layers/workspace.h"

namespace specrace {

// A layer's vector mixes a part of the token's row of `table` with a part of the projection of its main embedding.
struct PerLayerEmbedding {
  Matrix table, projection;
  RmsNorm norm;  // The norm applies to each layer's part of the projection.

  int size() const { return int(norm.weight.size()); }

  void check(int vocab_size, int hidden_size, int num_layers) const {
    require(size() > 0 && table.num_inputs % size() == 0 && table.num_inputs / size() >= num_layers,
            "per-layer embeddings need a part for each layer");
    table.require_shape(vocab_size, table.num_inputs);
    projection.require_shape(table.num_inputs, hidden_size);
  }

  // Returns rows that hold all the layers' vectors side by side.
  Rows run(Rows embedded, const Batch& batch, Scratch& scratch, Workspace& work) const {
    const Rows vectors = rows_in(scratch, embedded.count, table.num_inputs);
    work.store_products({&projection}, embedded, {}, vectors);
    const float projection_scale = 1 / std::sqrt(float(work.hidden_size)), table_scale = std::sqrt(float(size()));
    const Job job{"embedding", vectors.count, 8 * kWorkPerFloat * vectors.count * table.num_inputs,
                  size_t(padded(table.num_inputs))};
    work.parallel_for(job, [&](int row, float* looked_up) {
      float* values = vectors[row];
      table.unpack_row(work.kernels, batch.tokens[row].id, looked_up);
      for (int i = 0; i < table.num_inputs; ++i) values[i] *= projection_scale;
      for (int at = 0; at < table.num_inputs; at += size())
        norm.run(work.kernels, values + at, size(), values + at, size());
      for (int i = 0; i < table.num_inputs; ++i) values[i] = (values[i] + looked_up[i] * table_scale) * std::sqrt(0.5f);
    });
    return vectors;
  }
};

// A layer's last block is a gated network, in which the token's vector takes the place of up(x).
struct PerLayerInput {
  Matrix gate, down;
  ActivationFunction activation;
  RmsNorm output_norm;

  void check(int hidden_size, int size) const {
    gate.require_shape(size, hidden_size);
    down.require_shape(hidden_size, size);
    output_norm.require_size(hidden_size);
  }

  // Adds the block's output to `hidden`. `vectors` are what PerLayerEmbedding returned.
  void run(Rows vectors, int layer, Rows hidden, Workspace& work) const {
    const int size = gate.num_outputs;
    const Rows gated = rows_like(hidden, work.temporary[0], size);
    work.store_products({&gate}, hidden, {}, gated);
    const Inputs inputs = work.inputs_from({&down}, hidden.count, [&](int row, float* values) {
      RmsNorm().run(work.kernels, vectors.at(hidden.index(row)) + layer * size, size, values, padded(size));
      work.kernels.activate(activation, gated[row], values, padded(size));
      RmsNorm().run(work.kernels, gated[row], size, values, padded(size));
    });
    work.add_normed(output_norm, 1, hidden, work.block_output,
                    [&](Rows to) { work.add_product(down, inputs.of(down), to); });
  }
};

}  // namespace specrace
