// The gated short convolution, which LFM2 has in place of most of its attention.
//
// The input matrix yields an inner gate, an outer gate and the values, in that order. Then
//   result = outer gate * convolution(inner gate * values)
// A token's record is inner gate * values. There is no state, so rows are independent once they have their records.
#pragma once

#include "layers/recurrence.h"

namespace specrace {

struct ShortConvolution {
  Matrix input, output;
  Convolution convolution;

  Recurrence recurrence = {};  // `prepare` sets this.

  void prepare(int hidden_size, CacheLayout& layout) {
    input.require_shape(3 * hidden_size, hidden_size);
    output.require_shape(hidden_size, hidden_size);
    recurrence = {convolution, hidden_size, padded(hidden_size), 0, layout.recurrent};
  }

  void run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const {
    const int size = output.num_inputs;
    const Rows projected = rows_in(work.temporary[0], in.count, input.num_outputs);
    work.store_products({&input}, in, norm, projected);
    work.parallel_for({"records", in.count, 8.0 * in.count * size}, [&](int row, float*) {
      float* own = projected[row];
      for (int i = 0; i < size; ++i) own[i] *= own[2 * size + i];
      recurrence.keep(projected, batch.sequence_of(row), batch.tokens[row].slot);
    });
    if (out.count == 0) return;
    const auto fill = [&](int index, float* values) {
      const int row = out.index(index);
      const ConvolutionTaps taps =
          recurrence.taps(convolution, projected, batch.sequence_of(row), batch.tokens[row].slot);
      work.kernels.convolve(taps, 0, size, projected[row] + size, values);
    };
    work.add_product(output, work.inputs_from({&output}, out.count, fill).of(output), out);
  }
};

}  // namespace specrace
