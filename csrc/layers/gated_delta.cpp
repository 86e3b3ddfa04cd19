#include "layers/gated_delta.h"

#include <cmath>

namespace specrace {

void GatedDelta::run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const {
  const Rows projected = rows_in(work.temporary[0], in.count, record_size() + gate.num_outputs);
  work.store_products({&qkv, &beta, &decay, &gate}, in, norm, projected);
  size_t num_floats = 0;
  for (const Batch::Sequence& sequence : batch.sequences) {
    work.for_each_row(sequence.end_row - sequence.begin_row, 0, [&](int index, float*) {
      float *row = projected[sequence.begin_row + index],
            *record = sequence.cache->recurrent().record(sequence.first_slot + index);
      work.kernels.delta_gates(row + betas_at(), row + decays_at(), decay_rates.data(), step_biases.data(),
                               num_value_heads());
      if (record) std::copy_n(row, record_size(), record + record_offset);
    });
    const size_t step_floats = 2 * (padded(key_dim) + padded(value_dim)), strip_floats = padded(key_dim) * kBlock;
    num_floats = std::max(num_floats, sequence.steps.size() * step_floats + sequence.num_scratch_states * strip_floats);
  }
  const Rows mixed = rows_in(work.temporary[1], in.count, output.num_inputs);
  work.parallel_for(int(batch.sequences.size()) * num_key_heads, num_floats, [&](int item, float* scratch) {
    run_key_head(work.kernels, batch.sequences[item / num_key_heads], item % num_key_heads, projected, mixed, scratch);
  });
  if (out.count > 0) work.add_product(output, mixed, out);
}

// Takes all of a sequence's steps for the value heads that share one key head.
void GatedDelta::run_key_head(const Kernels& kernels, const Batch::Sequence& sequence, int key_head, Rows projected,
                              Rows mixed, float* scratch) const {
  const KvCache& cache = *sequence.cache;
  const int key_size = padded(key_dim), value_size = padded(value_dim), num_steps = int(sequence.steps.size());
  const auto row_of = [&](int slot) { return sequence.begin_row + slot - sequence.first_slot; };
  const auto record_of = [&](int slot) -> const float* {
    return slot < sequence.first_slot ? cache.recurrent().record(slot) + record_offset : projected[row_of(slot)];
  };
  const auto convolve = [&](int slot, int first_channel, int size, float* result) {
    const float *inputs[kMaxConvolutionTaps], *weights[kMaxConvolutionTaps];
    int num_taps = 0;
    for (auto tap = convolution.rbegin(); tap != convolution.rend() && slot >= 0; ++tap, slot = cache.parent(slot)) {
      inputs[num_taps] = record_of(slot);
      weights[num_taps++] = tap->data();
    }
    kernels.convolve(inputs, weights, num_taps, first_channel, size, result);
  };
  // The scratch holds these four vectors for each step, and then one strip of each scratch state.
  const auto query = [&](int step) { return scratch + size_t(step) * 2 * (key_size + value_size); };
  const auto key = [&](int step) { return query(step) + key_size; };
  const auto value = [&](int step) { return key(step) + key_size; };
  const auto result = [&](int step) { return value(step) + value_size; };

  for (int step = 0; step < num_steps; ++step) {
    convolve(sequence.steps[step].slot, key_head * key_dim, key_dim, query(step));
    convolve(sequence.steps[step].slot, (num_key_heads + key_head) * key_dim, key_dim, key(step));
    query_norm.run(kernels, query(step), key_dim, query(step), key_size);
    key_norm.run(kernels, key(step), key_dim, key(step), key_size);
  }
  const int group_size = num_value_heads() / num_key_heads;
  for (int member = 0; member < group_size; ++member) {
    const int head = has_tiled_heads ? member * num_key_heads + key_head : key_head * group_size + member;
    for (int step = 0; step < num_steps; ++step) {
      convolve(sequence.steps[step].slot, 2 * num_key_heads * key_dim + head * value_dim, value_dim, value(step));
    }
    // A state lies in strips of 32 columns. They are independent, and one stays in the L1 cache for all the steps.
    for (int column = 0; column < value_size; column += kBlock) {
      float* own = cache.recurrent().state() + state_offset + size_t(head * value_size + column) * key_size;
      const auto strip = [&](int state) {
        return state == 0 ? own : query(num_steps) + (state - 1) * key_size * kBlock;
      };
      for (int step = 0; step < num_steps; ++step) {
        const auto [slot, from, to] = sequence.steps[step];
        const float* record = record_of(slot);
        const DeltaToken token{query(step), key(step), value(step) + column, record[betas_at() + head],
                               record[decays_at() + head]};
        kernels.delta_step(token, key_size, strip(from), strip(to), result(step) + column);
      }
    }
    for (int step = 0; step < num_steps; ++step) {
      const int row = row_of(sequence.steps[step].slot);
      if (row < sequence.begin_row) continue;
      float* gated = value(step);
      RmsNorm().run(kernels, projected[row] + record_size() + head * value_dim, value_dim, gated, value_size);
      output_norm.run(kernels, result(step), value_dim, result(step), value_size);
      kernels.activate({}, gated, result(step), value_size);
      std::copy_n(gated, value_dim, mixed[row] + head * value_dim);
    }
  }
}

void GatedDelta::prepare(int hidden_size, CacheLayout& layout) {
  const int num_heads = num_value_heads();
  require(num_key_heads > 0 && num_heads % num_key_heads == 0, "heads must form equal groups");
  value_dim = gate.num_outputs / num_heads;
  key_dim = (qkv.num_outputs - gate.num_outputs) / (2 * num_key_heads);
  require(0 < std::min(key_dim, value_dim) && std::max(key_dim, value_dim) <= 512,
          "a head's size must be from 1 to 512");
  qkv.require_shape(2 * num_key_heads * key_dim + num_heads * value_dim, hidden_size);
  for (const Matrix* matrix : {&beta, &decay}) matrix->require_shape(num_heads, hidden_size);
  gate.require_shape(num_heads * value_dim, hidden_size);
  output.require_shape(hidden_size, gate.num_outputs);
  output_norm.require_size(value_dim);
  require(int(decay_rates.size()) == num_heads && int(step_biases.size()) == num_heads,
          "each value head needs its decay rate and its step bias");
  require(!convolution.empty() && convolution.size() <= kMaxConvolutionTaps, "a convolution needs from 1 to 8 taps");
  for (const auto& tap : convolution) require(int(tap.size()) == qkv.num_outputs, "a tap has the wrong size");

  // These RMS norms scale a key to length 1, and a query to 1 / sqrt(key_dim).
  key_norm = {std::vector<float>(key_dim, 1 / std::sqrt(float(key_dim))), 1e-6f / key_dim};
  query_norm = {std::vector<float>(key_dim, 1.f / key_dim), key_norm.epsilon};
  RecurrentLayout& shared = layout.recurrent;
  state_offset = shared.state_floats;
  record_offset = shared.record_floats;
  shared.state_floats += size_t(num_heads) * padded(key_dim) * padded(value_dim);
  shared.record_floats += record_size();
  shared.lookback = std::max(shared.lookback, int(convolution.size()) - 1);
}

}  // namespace specrace
