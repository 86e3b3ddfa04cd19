// A linear layer for the transformers back end, which runs on PyTorch's own bf16 weights and its own threads.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/require.h"

namespace specrace {

// Between PyTorch's operations its OpenMP threads spin, and would fight a pool of ours for the cores. So we ask the
// OpenMP that it has loaded to run the task on each of them. Without one, the calling thread does it all.
template <class Task>
void on_each_thread(int num_threads, Task& task) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  parallel ? parallel([](void* task) { (*static_cast<Task*>(task))(); }, &task, num_threads, 0) : task();
}

// `weights` and `bf16_inputs` are [row][size], and `results` is [row of inputs][row of weights].
inline void multiply_unpacked(const Kernels& kernels, int num_threads, std::span<const uint16_t> weights,
                              std::span<const uint16_t> bf16_inputs, size_t size, float* results) {
  constexpr size_t kOutputsAtOnce = 32, kRowsAtOnce = 16;  // Together, they fit the L2 cache.
  require(num_threads > 0 && size > 0 && size % kBlock == 0, "rows must be whole blocks");
  const size_t num_outputs = weights.size() / size, num_rows = bf16_inputs.size() / size;
  require(num_outputs % kOutputsAtOnce == 0, "outputs must be whole blocks");
  std::vector<float> inputs(bf16_inputs.size());
  kernels.widen(bf16_inputs.data(), inputs.size(), inputs.data());

  std::atomic<size_t> next{0};
  auto task = [&] {
    const FlushDenormals flush;
    for (size_t first; (first = next.fetch_add(kOutputsAtOnce)) < num_outputs;) {
      for (size_t row = 0; row < num_rows; row += kRowsAtOnce) {
        for (size_t output = first; output < first + kOutputsAtOnce; output += kUnpackedOutputs) {
          kernels.multiply_unpacked(&weights[output * size], &inputs[row * size],
                                    int(std::min(kRowsAtOnce, num_rows - row)), size,
                                    results + row * num_outputs + output, num_outputs);
        }
      }
    }
  };
  on_each_thread(num_threads, task);
}

}  // namespace specrace
