#include "layers/gated_delta.h"

#include <cmath>

namespace specrace {

// Only the recurrence must take the steps in order. The convolutions come before it and the output norm after it, as
// jobs of their own, so that it can be split by strips of 32 columns of a state, which are independent.
struct GatedDelta::Pass {
  const GatedDelta& block;
  const Batch& batch;
  Workspace& work;
  const Rows projected;
  const int key_size = padded(block.key_dim), value_size = padded(block.value_dim);
  const int group_size = block.num_value_heads() / block.num_key_heads;

  struct Step {
    const Batch::Sequence* sequence;
    int slot;
  };
  std::vector<Step> steps = {};       // The steps of all sequences.
  std::vector<int> first_steps = {};  // [sequence]
  std::vector<int> step_of_row = std::vector<int>(projected.count);
  float* vectors = nullptr;

  // The vectors lie as [key head][step][query, key], and then as [value head][step][value]. Results replace the values.
  float* query(int key_head, int step) const { return vectors + (key_head * steps.size() + step) * 2 * key_size; }
  float* value(int head, int step) const {
    return query(block.num_key_heads, 0) + (head * steps.size() + step) * value_size;
  }
  int head_in_group(int key_head, int member) const {
    return block.has_tiled_heads ? member * block.num_key_heads + key_head : key_head * group_size + member;
  }
  float* record_of(const Batch::Sequence& sequence, int slot) const {
    return block.recurrence.record(projected, sequence, slot);
  }

  void list_steps() {
    for (const Batch::Sequence& sequence : batch.sequences) {
      first_steps.push_back(int(steps.size()));
      for (const auto [slot, from, to] : sequence.steps) {
        if (slot >= sequence.first_slot)
          step_of_row[sequence.begin_row + slot - sequence.first_slot] = int(steps.size());
        steps.push_back({&sequence, slot});
      }
    }
    vectors = work.temporary[1].reserve(steps.size() * block.num_key_heads * (2 * key_size + group_size * value_size));
  }

  // Turns a new token's betas and decays into factors, and keeps its record if the cache wants one.
  void record(const Batch::Sequence& sequence, int slot) const {
    float* row = record_of(sequence, slot);
    work.kernels.delta_gates(row + block.betas_at(), row + block.decays_at(), block.decay_rates.data(),
                             block.step_biases.data(), block.num_value_heads());
    block.recurrence.keep(projected, sequence, slot);
  }

  void convolve(int step, int key_head) const {
    const auto [sequence, own_slot] = steps[step];
    if (key_head == 0 && own_slot >= sequence->first_slot) record(*sequence, own_slot);
    const ConvolutionTaps taps = block.recurrence.taps(block.convolution, projected, *sequence, own_slot);
    const Kernels& kernels = work.kernels;
    const int key_dim = block.key_dim, keys_at = block.num_key_heads * key_dim;
    float *own_query = query(key_head, step), *own_key = own_query + key_size;
    kernels.convolve(taps, key_head * key_dim, key_dim, nullptr, own_query);
    kernels.convolve(taps, keys_at + key_head * key_dim, key_dim, nullptr, own_key);
    block.query_norm.run(kernels, own_query, key_dim, own_query, key_size);
    block.key_norm.run(kernels, own_key, key_dim, own_key, key_size);
    for (int member = 0; member < group_size; ++member) {
      const int head = head_in_group(key_head, member);
      kernels.convolve(taps, 2 * keys_at + head * block.value_dim, block.value_dim, nullptr, value(head, step));
    }
  }

  // A strip stays in the L1 cache for all the steps. `scratch` holds one strip of each scratch state.
  void advance(int sequence_index, int key_head, int member, int column, float* scratch) const {
    const Batch::Sequence& sequence = batch.sequences[sequence_index];
    const int head = head_in_group(key_head, member);
    float* own = block.recurrence.state(sequence) + size_t(head * value_size + column) * key_size;
    const auto strip = [&](int state) { return state == 0 ? own : scratch + size_t(state - 1) * key_size * kBlock; };
    for (int step = first_steps[sequence_index]; const auto [slot, from, to] : sequence.steps) {
      const float *record = record_of(sequence, slot), *own_query = query(key_head, step);
      float* own_value = value(head, step++) + column;
      const DeltaToken token{own_query, own_query + key_size, own_value, record[block.betas_at() + head],
                             record[block.decays_at() + head]};
      work.kernels.delta_step(token, key_size, strip(from), strip(to), own_value);
    }
  }

  // Writes a row's inputs of the output matrix.
  void gate(int row, float* values) const {
    const int value_dim = block.value_dim, size = block.output.num_inputs;
    for (int head = 0; head < block.num_value_heads(); ++head) {
      float *result = value(head, step_of_row[row]), gated[kMaxDeltaHeadSize];
      RmsNorm().run(work.kernels, projected[row] + block.record_size() + head * value_dim, value_dim, gated,
                    value_size);
      block.output_norm.run(work.kernels, result, value_dim, result, value_size);
      work.kernels.activate({}, gated, result, value_size);
      std::copy_n(gated, value_dim, values + head * value_dim);
    }
    std::fill(values + size, values + padded(size), 0.f);
  }
};

void GatedDelta::run(const RmsNorm& norm, Rows in, Rows out, const Batch& batch, Workspace& work) const {
  Pass pass{*this, batch, work, rows_in(work.temporary[0], in.count, record_size() + gate.num_outputs)};
  work.store_products({&qkv, &beta, &decay, &gate}, in, norm, pass.projected);
  pass.list_steps();
  const int num_steps = int(pass.steps.size());
  const Job convolution_job{"convolution", num_steps * num_key_heads, 2 * kWorkPerFloat * num_steps * qkv.num_outputs};
  work.parallel_for(convolution_job,
                    [&](int item, float*) { pass.convolve(item / num_key_heads, item % num_key_heads); });

  const int num_strips = blocks_for(value_dim), per_key_head = pass.group_size * num_strips,
            per_sequence = num_key_heads * per_key_head;
  Job job{"delta rule", int(batch.sequences.size()) * per_sequence,
          12.0 * (num_steps + 3) * key_dim * gate.num_outputs};
  for (const Batch::Sequence& sequence : batch.sequences) {
    job.scratch_floats = std::max(job.scratch_floats, size_t(sequence.num_scratch_states) * pass.key_size * kBlock);
  }
  work.parallel_for(job, [&](int item, float* scratch) {
    pass.advance(item / per_sequence, item % per_sequence / per_key_head, item % per_key_head / num_strips,
                 item % num_strips * kBlock, scratch);
  });
  if (out.count == 0) return;
  const auto fill = [&](int row, float* values) { pass.gate(out.index(row), values); };
  work.add_product(output, work.inputs_from({&output}, out.count, fill).of(output), out);
}

void GatedDelta::prepare(int hidden_size, CacheLayout& layout) {
  const int num_heads = num_value_heads();
  require(num_key_heads > 0 && num_heads % num_key_heads == 0, "heads must form equal groups");
  value_dim = gate.num_outputs / num_heads;
  key_dim = (qkv.num_outputs - gate.num_outputs) / (2 * num_key_heads);
  require(0 < std::min(key_dim, value_dim) && std::max(key_dim, value_dim) <= kMaxDeltaHeadSize,
          "a head's size must be from 1 to 512");
  qkv.require_shape(2 * num_key_heads * key_dim + num_heads * value_dim, hidden_size);
  for (const Matrix* matrix : {&beta, &decay}) matrix->require_shape(num_heads, hidden_size);
  gate.require_shape(num_heads * value_dim, hidden_size);
  output.require_shape(hidden_size, gate.num_outputs);
  output_norm.require_size(value_dim);
  require(int(decay_rates.size()) == num_heads && int(step_biases.size()) == num_heads,
          "each value head needs its decay rate and its step bias");

  // The two RMS norms scale a key to length 1, and a query to 1 / sqrt(key_dim).
  key_norm = {std::vector<float>(key_dim, 1 / std::sqrt(float(key_dim))), 1e-6f / key_dim};
  query_norm = {std::vector<float>(key_dim, 1.f / key_dim), key_norm.epsilon};
  const size_t state_floats = size_t(num_heads) * padded(key_dim) * padded(value_dim);
  recurrence = {convolution, qkv.num_outputs, record_size(), state_floats, layout.recurrent};
}

}  // namespace specrace
