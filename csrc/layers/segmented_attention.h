// Shares the attention of one layer among the threads.
//
// Queries of the same key-value head read it together, in runs. Where there are enough runs, a thread takes a whole
// one, and folds its segments as it goes. Where there are few, as in decoding, each segment of a run is an item of its
// own, and a second job folds them. The bits are the same either way.
#pragma once

#include "layers/workspace.h"

namespace specrace {

class SegmentedAttention {
 public:
  struct Request {
    const float* vector;
    AttentionSpan span;
    float sink;         // A score that joins the softmax without a value, or -infinity.
    const float* gate;  // If there is a gate, its sigmoid multiplies the result.
    float* result;
  };

  SegmentedAttention(int head_dim, size_t num_requests, Workspace& work) : head_dim_(head_dim), work_(work) {
    requests_.reserve(num_requests);
  }

  void start_head(const CachedHead& cached) { heads_.push_back({cached, int(requests_.size()), 0}); }
  void add(const Request& request) {
    requests_.push_back(request);
    ++heads_.back().count;
  }
  void run(int max_pages);

 private:
  struct Run {
    CachedHead cached;
    int first, count;  // A range of `requests_`.
    int first_segment = 0, num_segments = 0;
    size_t first_partial = 0;  // If the run is split, its results lie as [query][segment] from here on.
  };

  std::vector<Run> cut_into_runs(int max_length) const;
  static int most_segments_in(const std::vector<Run>& runs);
  void run_whole(const std::vector<Run>& runs, const Job& job);
  void run_split(const std::vector<Run>& runs, const Job& job, float* partials);
  void attend_segment(const Run& run, int segment, float* partials, size_t stride, float* scratch) const;
  void start(const Request& request, float* partial) const;
  void finish(const Request& request, const float* partial) const;

  const int head_dim_;
  Workspace& work_;
  std::vector<Request> requests_;
  std::vector<Run> heads_;
};

}  // namespace specrace
