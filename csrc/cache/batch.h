// The tokens of one forward pass, and where each lies in its sequence's cache.
#pragma once

#include <algorithm>

#include "cache/kv_cache.h"
#include "runtime/require.h"

namespace specrace {

// The new tokens of one sequence take its cache's next slots. backends/base.py describes the fields.
struct ForwardInput {
  KvCache* cache;
  std::vector<int> tokens, parents, logits_indices;
  int num_committed = 0;
};

constexpr int kMaxRows = 4096;  // The limit keeps every index into the activations within an int.

// Returns the numbers of rows and of logits indices in all.
inline std::pair<size_t, size_t> check_inputs(std::span<const ForwardInput> inputs,
                                              const std::shared_ptr<const CacheLayout>& layout) {
  size_t num_rows = 0, num_logits_rows = 0;
  for (const ForwardInput& input : inputs) {
    const auto& [cache, tokens, parents, logits_indices, num_committed] = input;
    require(cache && cache->layout == layout, "the cache belongs to another model");
    for (const auto& other : inputs) require(&other == &input || other.cache != cache, "use a cache once per call");
    require(!tokens.empty() && tokens.size() == parents.size(), "an input needs tokens, and a parent for each");
    require(0 <= num_committed && num_committed <= int(tokens.size()), "only an input's own tokens can be committed");
    int previous = -1;
    for (const int index : logits_indices) {
      require(previous < index && index < int(tokens.size()), "logits indices must ascend within the input");
      previous = index;
    }
    num_rows += tokens.size();
    num_logits_rows += logits_indices.size();
  }
  require(0 < num_rows && num_rows <= kMaxRows, "there are too few or too many rows for one call");
  return {num_rows, num_logits_rows};
}

// The tokens of all inputs are joined, and each is one row of the activations.
struct Batch {
  struct Token {
    int id, slot, position;
    int branch_begin, branch_end;  // The range of `branch_slots` with the part of its path that lies off the trunk.
  };
  struct Sequence {
    KvCache* cache;
    int first_slot, begin_row, end_row;
    std::vector<RecurrentStep> steps = {};
    int num_scratch_states = 0;
  };
  std::vector<Token> tokens;
  std::vector<Sequence> sequences;
  std::vector<int> logits_rows, branch_slots;
  int max_pages = 0;  // No sequence has more pages than this.

  void clear() {
    tokens.clear();
    sequences.clear();
    logits_rows.clear();
    branch_slots.clear();
    max_pages = 0;
  }

  // Starts a new batch, and extends the inputs' caches. If that throws, `sequences` lists those that it touched.
  void assign(std::span<const ForwardInput> inputs) {
    clear();
    for (const auto& [cache, ids, parents, logits_indices, num_committed] : inputs) {
      int slot = cache->size();
      sequences.push_back({cache, slot, int(tokens.size()), int(tokens.size() + ids.size())});
      cache->extend(parents, num_committed);
      Sequence& sequence = sequences.back();
      sequence.steps = cache->recurrent_steps(slot);
      for (const RecurrentStep& step : sequence.steps) {
        sequence.num_scratch_states = std::max(sequence.num_scratch_states, step.to);
      }
      for (const int index : logits_indices) logits_rows.push_back(int(tokens.size()) + index);
      for (const int id : ids) {
        const int branch_begin = int(branch_slots.size());
        cache->append_branch(slot, branch_slots);
        tokens.push_back({id, slot, cache->position(slot), branch_begin, int(branch_slots.size())});
        ++slot;
      }
      max_pages = std::max(max_pages, blocks_for(slot));
    }
  }

  // Extends the inputs' caches, and runs `body` on the batch. If that throws, the caches are as they were, except that
  // running out of memory halfway leaves those with a recurrent state fit only to be emptied.
  template <class Body>
  void run(std::span<const ForwardInput> inputs, const Body& body) {
    bool has_run = false;
    try {
      assign(inputs);
      has_run = true;
      body();
    } catch (...) {
      for (const Sequence& sequence : sequences) sequence.cache->abandon_pass(sequence.first_slot, has_run);
      throw;
    }
    for (const Sequence& sequence : sequences) sequence.cache->finish_pass();
  }

  // Starts a batch that only reads the caches. Each token sees what the last token in its cache saw.
  void assign_as_readers(std::span<const ForwardInput> inputs) {
    clear();
    for (const ForwardInput& input : inputs) {
      const int last = input.cache->size() - 1, first_row = int(tokens.size());
      require(last >= 0 && input.cache->position(last) == last, "a cache that is read must hold a text");
      sequences.push_back({input.cache, last + 1, first_row, first_row + int(input.tokens.size())});
      for (const int index : input.logits_indices) logits_rows.push_back(first_row + index);
      for (const int id : input.tokens) tokens.push_back({id, last, last, 0, 0});
      max_pages = std::max(max_pages, blocks_for(last + 1));
    }
  }

  const Sequence& sequence_of(int row) const {
    return *std::partition_point(sequences.begin(), sequences.end(),
                                 [&](const Sequence& own) { return own.end_row <= row; });
  }

  AttentionSpan attention_span(int row, int window) const {
    const auto [id, slot, position, begin, end] = tokens[row];
    return {std::max(0, position + 1 - window), position + 1 - (end - begin), position, branch_slots.data() + begin};
  }
};

}  // namespace specrace
