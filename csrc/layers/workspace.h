// What every block of the decoder works with: buffers, and parallel jobs that are cut to suit the number of threads.
#pragma once

#include <cstring>

#include "layers/rows.h"
#include "runtime/thread_pool.h"

namespace specrace {

// A parallel job. Its `work` is a rough count of int8 multiply-adds, which decides only how many threads take part.
struct Job {
  const char* name;
  int num_items;
  double work;
  size_t scratch_floats = 0;  // Each thread gets this many floats.
};
constexpr double kWorkPerFloat = 32;  // A norm or an activation costs about this much for each value.
// Starting a job and waiting for its end take a few microseconds, and each further thread adds a little. So less work
// than this is done by one thread, and a thread is called in only for a share of at least that size.
constexpr double kLeastParallelWork = 3 << 17, kLeastShare = 1 << 16;

// A product of a few rows waits for memory, which takes as long as about three more rows.
inline double product_work(const Matrix& matrix, int num_rows) {
  return double(matrix.num_outputs) * matrix.num_inputs * (num_rows + 3) * (1 + float_bytes(matrix.format));
}

// One item of a product: a panel of outputs, for a slice of the rows.
struct Tile {
  int panel, first_row, num_rows;

  Activations of(const Activations& all) const { return {all.format, all.data, num_rows, first_row, all.stride}; }
};

// The threads and buffers of a forward pass. The buffers only grow.
class Workspace {
 public:
  Workspace(const Kernels& kernels, ThreadPool& pool, int hidden_size)
      : kernels(kernels), hidden_size(hidden_size), pool_(pool), per_thread_(pool.size()) {}

  int num_threads() const { return pool_.size(); }
  // Returns how many parts to cut each of `num_items` into, so that every thread gets `items_per_thread`.
  int parts_for(int num_items, int items_per_thread) const {
    return num_threads() == 1 ? 1 : (items_per_thread * num_threads() + num_items - 1) / num_items;
  }

  // Calls task(item, scratch) for each item, and waits for them all.
  template <class Task>
  void parallel_for(const Job& job, const Task& task) {
    const int num_helpful =
        job.work < kLeastParallelWork ? 1 : int(std::min<double>(job.work / kLeastShare, num_threads()));
    for (int thread = 0; thread < num_helpful; ++thread) per_thread_[thread].reserve(job.scratch_floats);
    pool_.run(job.name, job.num_items, num_helpful,
              [&](int item, int thread) { task(item, per_thread_[thread].data()); });
  }

  // Calls task(row, scratch) for light work on rows of `size` values.
  template <class Task>
  void for_each_row(int num_rows, int size, const Task& task) {
    parallel_for({"rows", num_rows, kWorkPerFloat * num_rows * size, size_t(padded(size))}, task);
  }

  // Calls task(tile, sums) for the job's items as panels, with `scratch_floats` for each row. Where the panels are too
  // few to keep all threads busy to the end, the rows are sliced too.
  template <class Task>
  void for_each_tile(const Job& panels, int num_rows, const Task& task, int items_per_thread = 8) {
    constexpr int kLeastRows = 16;  // Each slice unpacks the weights anew.
    const int num_wanted = std::min(parts_for(panels.num_items, items_per_thread), std::max(1, num_rows / kLeastRows));
    const int height = (num_rows + 4 * num_wanted - 1) / (4 * num_wanted) * 4,
              num_slices = (num_rows + height - 1) / height;
    const Job job{panels.name, panels.num_items * num_slices, panels.work, panels.scratch_floats * height};
    parallel_for(job, [&](int item, float* sums) {
      const int first_row = item % num_slices * height;
      task(Tile{item / num_slices, first_row, std::min(height, num_rows - first_row)}, sums);
    });
  }

  // Quantises rows as the matrices need, after fill(row, values) has written them with their padding. The result is
  // valid until the next call.
  template <class Fill>
  Inputs inputs_from(Matrices matrices, int num_rows, const Fill& fill) {
    const int size = padded((*matrices.begin())->num_inputs);
    Inputs inputs;
    for (const Matrix* matrix : matrices) {
      if (!matrix || inputs.find(matrix->format) != inputs.forms + inputs.num_forms) continue;
      float* data = inputs_[inputs.num_forms].reserve(size_t(num_rows) * size);
      inputs.forms[inputs.num_forms++] = {matrix->format, data, num_rows};
    }
    for_each_row(num_rows, size, [&](int row, float* values) {
      fill(row, values);
      for (int i = 0; i < inputs.num_forms; ++i) {
        kernels.quantize_activations(values, 0, size / kBlock, inputs.forms[i], row);
      }
    });
    return inputs;
  }
  Inputs inputs_for(Matrices matrices, Rows in, const RmsNorm& norm = {}) {
    const int size = (*matrices.begin())->num_inputs;
    return inputs_from(matrices, in.count,
                       [&](int row, float* values) { norm.run(kernels, in[row], size, values, padded(size)); });
  }

  // Writes the products side by side, each padded to whole blocks.
  void store_products(Matrices matrices, const Inputs& inputs, Rows out) {
    const auto panels_of = [](const Matrix* matrix) { return matrix ? matrix->num_panels() : 0; };
    Job job{"input products", 0, 0, kBlock};
    for (const Matrix* matrix : matrices) {
      job.num_items += panels_of(matrix);
      if (matrix) job.work += product_work(*matrix, out.count);
    }
    for_each_tile(job, out.count, [&](Tile tile, float* sums) {
      auto matrix = matrices.begin();
      int panel = tile.panel;
      for (; panel >= panels_of(*matrix); ++matrix) panel -= panels_of(*matrix);
      (*matrix)->multiply(kernels, panel, tile.of(inputs.of(**matrix)), sums);
      for (int row = 0; row < tile.num_rows; ++row) {
        std::memcpy(out[tile.first_row + row] + tile.panel * kBlock, sums + row * kBlock, sizeof(float) * kBlock);
      }
    });
  }
  void store_products(Matrices matrices, Rows in, const RmsNorm& norm, Rows out) {
    store_products(matrices, inputs_for(matrices, in, norm), out);
  }

  void add_product(const Matrix& matrix, const Activations& inputs, Rows out) {
    const Job job{"output product", matrix.num_panels(), product_work(matrix, out.count), kBlock};
    for_each_tile(job, out.count, [&](Tile tile, float* sums) {
      matrix.multiply(kernels, tile.panel, tile.of(inputs), sums);
      for (int row = 0; row < tile.num_rows; ++row) {
        float* totals = out[tile.first_row + row] + tile.panel * kBlock;
        for (int i = 0; i < kBlock; ++i) totals[i] += sums[row * kBlock + i];
      }
    });
  }
  // `in` needs a row for each token of `out`, and may have others.
  void add_product(const Matrix& matrix, Rows in, Rows out) {
    add_product(matrix, inputs_for({&matrix}, {in.data, in.stride, out.count, out.indices}).of(matrix), out);
  }

  // Adds scale * norm(x) to `out`, where block(rows) adds x to the rows that it is given.
  template <class Block>
  void add_normed(const RmsNorm& norm, float scale, Rows out, Scratch& scratch, const Block& block) {
    if (out.count == 0 || (norm.is_absent() && scale == 1)) return block(out);
    const int size = padded(hidden_size);
    const Rows result = rows_like(out, scratch, size);
    parallel_for({"rows", out.count, 4.0 * out.count * size},
                 [&](int row, float*) { std::fill_n(result[row], size, 0.f); });
    block(result);
    for_each_row(out.count, size, [&](int row, float* normed) {
      norm.run(kernels, result[row], hidden_size, normed, size);
      kernels.add_scaled(out[row], normed, size, scale);
    });
  }

  const Kernels& kernels;
  const int hidden_size;
  std::vector<Scratch> rope_angles;   // [RoPE table][row][cosines, sines]
  Scratch temporary[4];               // The block that is running owns these.
  Scratch block_output, part_output;  // `add_normed` uses these, around a block and around a part of one.

 private:
  ThreadPool& pool_;
  std::vector<Scratch> per_thread_;
  Scratch inputs_[Inputs::kMaxForms];
};

}  // namespace specrace
