#include "cache/recurrent_state.h"

#include <algorithm>

namespace specrace {

size_t RecurrentState::num_bytes() const {
  const size_t num_records = records_.size() - std::count(records_.begin(), records_.end(), nullptr);
  return sizeof(float) * ((state_ ? layout_.state_floats : 0) + num_records * layout_.record_floats);
}

void RecurrentState::extend(int num_slots, int num_committed) {
  if (!layout_.has_layers()) return;
  if (layout_.has_state() && (!state_ || (num_committed > num_absorbed_ && state_.use_count() > 1))) {
    Memory own = layout_.states->take();
    layout_.states->copy(state_.get(), own.get());
    state_ = std::move(own);
  }
  for (int slot = int(records_.size()); slot < num_slots; ++slot) {
    records_.push_back(slot >= num_committed - layout_.lookback ? layout_.records->take() : nullptr);
  }
}

std::vector<RecurrentStep> RecurrentState::plan(std::span<const int> parents, int first_new_slot,
                                                int num_committed) const {
  std::vector<RecurrentStep> steps;
  if (!layout_.has_layers()) return steps;
  for (int slot = num_absorbed_; slot < num_committed; ++slot) steps.push_back({slot, 0, 0});

  // The last committed slot is the root. Only the branches that lead to a new slot are listed.
  const int root = num_committed - 1;
  std::vector<std::vector<int>> children(parents.size() - root);
  for (int slot = int(parents.size()) - 1; slot > root; --slot) {
    if (slot >= first_new_slot || !children[slot - root].empty()) children[parents[slot] - root].push_back(slot);
  }
  std::vector<RecurrentStep> stack;
  const auto push_children = [&](int slot, int state) {
    // The first to be pushed runs last, so it may overwrite its parent's state unless that is the sequence's own.
    bool may_overwrite = state != 0;
    for (const int child : children[slot - root]) {
      stack.push_back({child, state, may_overwrite ? state : state + 1});
      may_overwrite = false;
    }
  };
  for (push_children(root, 0); !stack.empty();) {
    steps.push_back(stack.back());
    stack.pop_back();
    push_children(steps.back().slot, steps.back().to);
  }
  return steps;
}

void RecurrentState::absorb(int num_committed) {
  if (!layout_.has_layers()) return;
  for (int slot = std::max(0, num_absorbed_ - layout_.lookback); slot < num_committed - layout_.lookback; ++slot) {
    records_[slot].reset();
  }
  num_absorbed_ = num_committed;
}

void RecurrentState::move(const std::vector<int>& slots, int first_slot) {
  if (!layout_.has_layers()) return;
  for (const int slot : slots) records_[first_slot++] = records_[slot];
}

void RecurrentState::trim(int num_slots) {
  records_.resize(std::min<size_t>(records_.size(), num_slots));
  if (num_slots > 0) return;
  state_.reset();
  num_absorbed_ = 0;
}

std::vector<Buffer> RecurrentState::buffers() const {
  std::vector<Buffer> found;
  if (state_) found.push_back({state_, sizeof(float) * layout_.state_floats});
  for (int slot = std::max(0, num_absorbed_ - layout_.lookback); slot < num_absorbed_; ++slot) {
    found.push_back({records_[slot], sizeof(float) * layout_.record_floats});
  }
  return found;
}

}  // namespace specrace
