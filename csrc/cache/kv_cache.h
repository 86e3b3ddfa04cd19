// What the layers remember of one sequence: keys and values, and the state of any recurrent layers.
//
// Slots fill in the order in which tokens arrive, and each names its parent, so the cache holds a tree. Its trunk is
// the run of slots whose number equals their position. Copying a cache forks it: the two share memory until one writes.
//
// Slots are committed when they are kept, or when an input says so. The next forward pass then frees the pages that
// have left the sliding window, and advances the recurrent state. The cache cannot go back past either.
#pragma once

#include <tuple>

#include "cache/pages.h"
#include "cache/recurrent_state.h"

namespace specrace {

struct CacheLayout {
  PageLayout full, sliding;  // Layers with a sliding window have pages of their own, so that the old ones can be freed.
  int window = 0;            // No sliding layer has a wider one.
  RecurrentLayout recurrent;
};

class KvCache {
 public:
  explicit KvCache(std::shared_ptr<const CacheLayout> layout)
      : layout(layout), full_(layout->full), sliding_(layout->sliding), recurrent_(layout->recurrent) {}
  // Makes a cache with a text of that many committed slots, whose `buffers` the caller must fill.
  KvCache(std::shared_ptr<const CacheLayout> layout, int num_slots);

  int size() const { return int(parents_.size()); }
  // The cache cannot be cut back to fewer slots than this, except to none.
  int min_slots() const;
  size_t num_bytes() const { return full_.num_bytes() + sliding_.num_bytes() + recurrent_.num_bytes(); }
  int parent(int slot) const { return parents_[slot]; }
  int position(int slot) const { return positions_[slot]; }
  CachedHead head(bool slides, int index) const { return (slides ? sliding_ : full_).head(index); }
  const std::vector<Memory>& pages(bool slides) const { return (slides ? sliding_ : full_).all(); }
  const RecurrentState& recurrent() const { return recurrent_; }

  // Adds a slot per parent, ready to be written, of which the first `num_committed` are committed. The parent of slot 0
  // is -1.
  void extend(std::span<const int> parents, int num_committed);
  std::vector<RecurrentStep> recurrent_steps(int first_new_slot) const {
    return recurrent_.plan(parents_, first_new_slot, num_committed_);
  }
  // One of these ends each forward pass. A pass that failed halfway may have advanced only some recurrent layers.
  void finish_pass();
  void abandon_pass(int first_new_slot, bool has_run);

  // Appends the slots of `slot` and of its ancestors that lie off the trunk, in position order.
  void append_branch(int slot, std::vector<int>& slots) const;
  // Makes the path that ends at `slot` the trunk, and drops everything else.
  void keep(int slot);
  void trim(int num_slots);

  // Returns all that is needed to continue the text: the full pages, the window's pages, and the recurrent state.
  // The buffers hold only numbers, so no content can make a pass read or write out of bounds.
  std::tuple<std::vector<Buffer>, std::vector<Buffer>, std::vector<Buffer>> buffers();

  const std::shared_ptr<const CacheLayout> layout;

 private:
  void resize(int num_slots);
  int window_start() const { return std::max(0, size() + 1 - layout->window); }  // The next token sees from here on.

  Pages full_, sliding_;
  RecurrentState recurrent_;
  std::vector<int> parents_, positions_;
  int num_committed_ = 0;  // Every later slot descends from the last of these.
  bool is_spoilt_ = false;
};

}  // namespace specrace
