// What the recurrent layers hold for one sequence.
//
// A state cannot be rolled back, so it takes in only slots that are committed. For each later slot, a record keeps what
// the layers were given. A forward pass replays the records on copies of the state, and so can follow any branch of a
// tree. Layers that only convolve have no state, and keep just the records of the last few committed slots.
#pragma once

#include <span>
#include <vector>

#include "runtime/memory.h"

namespace specrace {

// The sizes cover all recurrent layers. Each layer has its own part of the state, and of every record.
struct RecurrentLayout {
  size_t state_floats = 0, record_floats = 0;
  int lookback = 0;                           // A convolution also reads the records of this many ancestors.
  std::shared_ptr<PagePool> states, records;  // The pools are made once all layers have been added.

  bool has_layers() const { return record_floats > 0; }
  bool has_state() const { return state_floats > 0; }
};

// A step takes one slot into a state. State 0 is the sequence's own, and the others are scratch.
struct RecurrentStep {
  int slot, from, to;
};

// A copy shares its memory with the original until one of them writes.
class RecurrentState {
 public:
  explicit RecurrentState(const RecurrentLayout& layout) : layout_(layout) {}

  int num_absorbed() const { return num_absorbed_; }  // The state has taken in this many slots.
  size_t num_bytes() const;
  float* state() const { return reinterpret_cast<float*>(state_.get()); }
  float* record(int slot) const { return reinterpret_cast<float*>(records_[slot].get()); }  // A slot may have none.

  // Makes room for a forward pass that grows the cache to `num_slots`, of which the first `num_committed` are
  // committed.
  void extend(int num_slots, int num_committed);
  // Returns that pass's steps: the committed slots in place, and then, depth first, the paths to its new slots.
  std::vector<RecurrentStep> plan(std::span<const int> parents, int first_new_slot, int num_committed) const;
  // Notes that the pass has run, and frees the records that nothing needs any more.
  void absorb(int num_committed);
  void move(const std::vector<int>& slots, int first_slot);
  void trim(int num_slots);
  // Returns any state, and the records that a convolution still reads.
  std::vector<Buffer> buffers() const;

 private:
  const RecurrentLayout& layout_;
  Memory state_;
  std::vector<Memory> records_;  // [slot]
  int num_absorbed_ = 0;
};

}  // namespace specrace
