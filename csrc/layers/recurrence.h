// What all recurrent mixers have in common: a place in the cache, and a short causal convolution along a token's path.
//
// A mixer projects each new token to a row, which starts with the token's record. cache/recurrent_state.h says how
// records and states follow a tree.
#pragma once

#include "cache/batch.h"
#include "layers/workspace.h"

namespace specrace {

using Convolution = std::vector<std::vector<float>>;  // [tap][channel], with the oldest tap first

// One layer's part of the state and of every record.
class Recurrence {
 public:
  Recurrence() = default;
  // The convolution's channels are the first values of a record. A mixer that only convolves has no state.
  Recurrence(const Convolution& convolution, int num_channels, int record_size, size_t state_floats,
             RecurrentLayout& layout)
      : state_offset_(layout.state_floats), record_offset_(layout.record_floats), record_size_(record_size) {
    require(!convolution.empty() && convolution.size() <= kMaxConvolutionTaps, "a convolution needs from 1 to 8 taps");
    require(state_floats > 0 || convolution.size() > 1, "a mixer without a state needs at least 2 taps");
    for (const auto& tap : convolution) require(int(tap.size()) == num_channels, "a tap has the wrong size");
    layout.state_floats += state_floats;
    layout.record_floats += record_size;
    layout.lookback = std::max(layout.lookback, int(convolution.size()) - 1);
  }

  float* state(const Batch::Sequence& sequence) const { return sequence.cache->recurrent().state() + state_offset_; }

  float* record(Rows projected, const Batch::Sequence& sequence, int slot) const {
    if (slot < sequence.first_slot) return sequence.cache->recurrent().record(slot) + record_offset_;
    return projected[sequence.begin_row + slot - sequence.first_slot];
  }

  // Copies a new token's record to the cache, if the cache wants it.
  void keep(Rows projected, const Batch::Sequence& sequence, int slot) const {
    float* kept = sequence.cache->recurrent().record(slot);
    if (kept) std::copy_n(record(projected, sequence, slot), record_size_, kept + record_offset_);
  }

  // Pairs the records of a slot and of its nearest ancestors with their weights.
  ConvolutionTaps taps(const Convolution& convolution, Rows projected, const Batch::Sequence& sequence,
                       int slot) const {
    ConvolutionTaps taps{};
    for (auto tap = convolution.rbegin(); tap != convolution.rend() && slot >= 0; ++tap) {
      taps.inputs[taps.count] = record(projected, sequence, slot);
      taps.weights[taps.count++] = tap->data();
      slot = sequence.cache->parent(slot);
    }
    return taps;
  }

 private:
  size_t state_offset_ = 0, record_offset_ = 0;
  int record_size_ = 0;
};

}  // namespace specrace
