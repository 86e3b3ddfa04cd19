#include "layers/segmented_attention.h"

namespace specrace {
namespace {

constexpr int kItemsPerThread = 4;
constexpr int kLeastEfficientRun =
    24;  // Fewer queries than this spend a large share of their time on reading the cache.
constexpr size_t kMaxPartialFloats = 1 << 23;

PartialAttention& partial_at(float* floats) { return *reinterpret_cast<PartialAttention*>(floats); }

bool covers(const AttentionSpan& span, int segment) {
  return span.first / kSegment <= segment && segment <= span.last / kSegment;
}

}  // namespace

void SegmentedAttention::run(int max_pages) {
  const int num_requests = int(requests_.size()), num_wanted = work_.parts_for(1, kItemsPerThread);
  std::vector<Run> runs = cut_into_runs(std::clamp(num_requests / num_wanted, kLeastEfficientRun, kMaxQueries));
  const size_t num_floats =
      (runs.back().first_partial + size_t(runs.back().count) * runs.back().num_segments) * partial_floats(head_dim_);
  const bool splits = int(runs.size()) < num_wanted && most_segments_in(runs) > 1 && num_floats <= kMaxPartialFloats;
  if (!splits && int(runs.size()) < work_.num_threads())
    runs = cut_into_runs(std::clamp(num_requests / work_.num_threads(), 1, kMaxQueries));

  Job job{"attention", int(runs.size()), 0, kMaxQueries * (2 * padded(head_dim_) + size_t(max_pages) * kBlock)};
  for (const Run& run : runs) {
    const AttentionSpan& span = requests_[run.first].span;
    job.work += 6.0 * (run.count + 3) * (span.last - span.first + kBlock) * head_dim_;
  }
  splits ? run_split(runs, job, work_.temporary[3].reserve(num_floats)) : run_whole(runs, job);
}

// Cuts each head's queries into runs of nearly equal length.
std::vector<SegmentedAttention::Run> SegmentedAttention::cut_into_runs(int max_length) const {
  std::vector<Run> runs;
  size_t num_partials = 0;
  for (const Run& head : heads_) {
    const int num_runs = (head.count + max_length - 1) / max_length, length = (head.count + num_runs - 1) / num_runs;
    for (int first = head.first; first < head.first + head.count; first += length) {
      const int count = std::min(length, head.first + head.count - first);
      int begin = INT32_MAX, end = 0;
      for (const Request& request : std::span(&requests_[first], count)) {
        begin = std::min(begin, request.span.first / kSegment);
        end = std::max(end, request.span.last / kSegment + 1);
      }
      runs.push_back({head.cached, first, count, begin, end - begin, num_partials});
      num_partials += size_t(count) * (end - begin);
    }
  }
  return runs;
}

int SegmentedAttention::most_segments_in(const std::vector<Run>& runs) {
  int most = 0;
  for (const Run& run : runs) most = std::max(most, run.num_segments);
  return most;
}

void SegmentedAttention::run_whole(const std::vector<Run>& runs, const Job& job) {
  const size_t stride = partial_floats(head_dim_), run_floats = kMaxQueries * stride;
  work_.parallel_for(
      {job.name, job.num_items, job.work, 2 * run_floats + job.scratch_floats}, [&](int item, float* scratch) {
        const Run& run = runs[item];
        const Request* requests = &requests_[run.first];
        float *totals = scratch, *partials = scratch + run_floats;
        for (int i = 0; i < run.count; ++i) start(requests[i], totals + i * stride);
        for (int segment = run.first_segment; segment < run.first_segment + run.num_segments; ++segment) {
          attend_segment(run, segment, partials, stride, partials + run_floats);
          for (int i = 0; i < run.count; ++i) {
            if (!covers(requests[i].span, segment)) continue;
            work_.kernels.fold_attention(partial_at(totals + i * stride), partial_at(partials + i * stride), head_dim_);
          }
        }
        for (int i = 0; i < run.count; ++i) finish(requests[i], totals + i * stride);
      });
}

void SegmentedAttention::run_split(const std::vector<Run>& runs, const Job& job, float* partials) {
  const size_t size = partial_floats(head_dim_);
  // Every run gets as many items as the longest has segments, and does nothing in those that it lacks.
  const int most_segments = most_segments_in(runs);
  work_.parallel_for({job.name, int(runs.size()) * most_segments, job.work, job.scratch_floats},
                     [&](int item, float* scratch) {
                       const Run* run = &runs[item / most_segments];
                       const int index = item % most_segments;
                       if (index >= run->num_segments) return;
                       attend_segment(*run, run->first_segment + index, partials + (run->first_partial + index) * size,
                                      run->num_segments * size, scratch);
                     });
  work_.parallel_for({"folding", int(requests_.size()), job.work / kSegment * 4, size}, [&](int item, float* total) {
    const Run& run =
        *std::partition_point(runs.begin(), runs.end(), [&](const Run& run) { return run.first + run.count <= item; });
    const Request& request = requests_[item];
    float* partial = partials + (run.first_partial + size_t(item - run.first) * run.num_segments) * size;
    start(request, total);
    for (int i = 0; i < run.num_segments; ++i, partial += size) {
      if (covers(request.span, run.first_segment + i))
        work_.kernels.fold_attention(partial_at(total), partial_at(partial), head_dim_);
    }
    finish(request, total);
  });
}

// Writes the partial result of each query that sees any of the segment. Successive queries' results lie `stride` apart.
void SegmentedAttention::attend_segment(const Run& run, int segment, float* partials, size_t stride,
                                        float* scratch) const {
  Query queries[kMaxQueries];
  int count = 0;
  for (int i = 0; i < run.count; ++i) {
    const Request& request = requests_[run.first + i];
    if (!covers(request.span, segment)) continue;
    AttentionSpan span = request.span;
    span.first = std::max(span.first, segment * kSegment);
    span.last = std::min(span.last, (segment + 1) * kSegment - 1);
    queries[count++] = {request.vector, span, &partial_at(partials + i * stride)};
  }
  if (count > 0) work_.kernels.attend(run.cached, queries, count, scratch);
}

// A query begins with its sink, which has a weight and no value. Without a sink, the first fold multiplies it by zero.
void SegmentedAttention::start(const Request& request, float* partial) const {
  std::fill_n(partial, partial_floats(head_dim_), 0.f);
  partial_at(partial) = {request.sink, 1};
}

void SegmentedAttention::finish(const Request& request, const float* partial) const {
  const float scale = 1 / reinterpret_cast<const PartialAttention*>(partial)->total_weight;
  const float* sums = partial + partial_floats(0);
  for (int i = 0; i < head_dim_; ++i) request.result[i] = sums[i] * scale;
  if (request.gate) work_.kernels.sigmoid_gate(request.result, request.gate, head_dim_);
}

}  // namespace specrace
