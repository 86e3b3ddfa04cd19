#include "cache/device_caches.h"

#include <cstring>

namespace specrace {
namespace table {
#include "../../src/specrace/backends/gpu/kernels/batch.h"
}

Memory DevicePool::take() {
  while (free_.empty()) {
    const int num_pages = grow_();
    free_.reserve(num_pages);  // Giving a page back must not throw.
    for (int page = num_pages - 1; page >= num_pages_; --page) free_.push_back(page);
    num_pages_ = std::max(num_pages_, num_pages);
  }
  int* number = new int(free_.back());
  free_.pop_back();
  return Memory(reinterpret_cast<std::byte*>(number), [number, self = shared_from_this()](std::byte*) {
    static_cast<DevicePool&>(*self).free_.push_back(*number);
    delete number;
  });
}

void DevicePool::copy(const std::byte* from, std::byte* to) {
  for (int slot = 0; slot < slots_per_page_; ++slot) move(from, slot, to, slot);
}

void DevicePool::move(const std::byte* from, int from_slot, const std::byte* to, int to_slot) {
  const int source = from ? number_of(from) * slots_per_page_ + from_slot : table::kNothing;
  moves.insert(moves.end(), {source, number_of(to) * slots_per_page_ + to_slot});
}

DeviceCaches::DeviceCaches(Pool full, Pool sliding, int window, Pool states, Pool records, int lookback) {
  require(bool(sliding) == (window > 0), "sliding layers need a window");
  require((records || !states) && 0 <= lookback && lookback < table::kMaxTaps,
          "recurrent layers need records, and a convolution of 1 to 8 taps");
  layout_->full = {.page_bytes = full ? sizeof(int) : 0, .pool = full};
  layout_->sliding = {.page_bytes = sliding ? sizeof(int) : 0, .pool = sliding};
  layout_->window = window;
  layout_->recurrent = {states ? 1u : 0u, records ? 1u : 0u, lookback, states, records};
}

void DeviceCaches::run(std::span<const ForwardInput> inputs, bool only_reads,
                       const std::function<void(Pass)>& launch) const {
  check_inputs(inputs, layout_);
  Batch batch;
  if (!only_reads) return batch.run(inputs, [&] { launch(describe(batch)); });
  batch.assign_as_readers(inputs);
  launch(describe(batch));
}

// Adds ints, or structs of them, to a table, and returns the index of the first.
template <class T>
static int append(std::vector<int>& ints, const std::vector<T>& values) {
  const int* first = reinterpret_cast<const int*>(values.data());
  ints.insert(ints.end(), first, first + values.size() * sizeof(T) / sizeof(int));
  return int(ints.size() - values.size() * sizeof(T) / sizeof(int));
}

static table::Step step_of(const Batch::Sequence& sequence, RecurrentStep step, int lookback) {
  const auto record = [&](int slot) { return DevicePool::number_of(sequence.cache->recurrent().record(slot)); };
  table::Step result{step.from, step.to, step.slot >= sequence.first_slot ? record(step.slot) : table::kNothing, {}};
  for (int back = 0, slot = step.slot; back <= lookback; ++back) {
    const int row = sequence.begin_row + slot - sequence.first_slot;
    result.sources[back] = slot < 0                      ? table::kNothing
                           : slot >= sequence.first_slot ? row
                                                         : table::kNothing - 1 - record(slot);
    if (slot >= 0) slot = sequence.cache->parent(slot);
  }
  return result;
}

DeviceCaches::Pass DeviceCaches::describe(const Batch& batch) const {
  Pass pass;
  std::vector<int>& ints = pass.table;
  ints.resize((sizeof(table::Batch) + batch.tokens.size() * sizeof(table::Token)) / sizeof(int));
  const int branches_at = append(ints, batch.branch_slots);
  std::vector<table::Token> tokens;
  std::vector<table::Sequence> sequences;
  std::vector<table::Step> steps;
  for (const Batch::Sequence& sequence : batch.sequences) {
    table::Token token{};
    for (const bool slides : {false, true}) {
      token.pages_at[slides] = int(ints.size());
      for (const Memory& page : sequence.cache->pages(slides)) ints.push_back(DevicePool::number_of(page.get()));
    }
    token.num_old_slots = sequence.first_slot;
    token.block_first = batch.tokens[sequence.begin_row].position;
    token.block_end = batch.tokens[sequence.end_row - 1].position + 1;
    for (int row = sequence.begin_row; row < sequence.end_row; ++row) {
      token.position = batch.tokens[row].position;
      token.slot = batch.tokens[row].slot;
      token.trunk = batch.attention_span(row, 1).trunk;
      token.branch_at = branches_at + batch.tokens[row].branch_begin;
      tokens.push_back(token);
      pass.positions.push_back(token.position);
    }
    const int first_step = int(steps.size()), state = DevicePool::number_of(sequence.cache->recurrent().state());
    for (const RecurrentStep& step : sequence.steps)
      steps.push_back(step_of(sequence, step, layout_->recurrent.lookback));
    sequences.push_back({first_step, int(steps.size()), state, pass.num_scratch_states});
    pass.num_scratch_states += sequence.num_scratch_states;
    pass.most_old_slots = std::max(pass.most_old_slots, sequence.first_slot);
  }
  pass.num_steps = int(steps.size());
  const table::Batch header{int(tokens.size()), int(batch.logits_rows.size()),   int(sequences.size()),
                            pass.num_steps,     append(ints, batch.logits_rows), append(ints, sequences),
                            append(ints, steps)};
  std::memcpy(ints.data(), &header, sizeof header);
  std::memcpy(ints.data() + sizeof header / sizeof(int), tokens.data(), tokens.size() * sizeof(table::Token));
  return pass;
}

}  // namespace specrace
