#pragma once

#include <stdexcept>

namespace specrace {

// Checks an argument. Python sees a failure as a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace specrace
