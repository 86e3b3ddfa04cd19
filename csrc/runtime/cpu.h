// What differs between processors: which kernels can run, and how denormals are switched off.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace specrace {

// Returns the kernel sets that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Throws std::invalid_argument unless the set is supported.
const Kernels& kernels_named(const std::string& name);

// While this object lives, its thread treats denormals as zero. vdpbf16ps always does so, so every other kernel must.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  uint64_t saved_;
};

// Tells the core that this thread is waiting in a loop.
void cpu_relax();

}  // namespace specrace
