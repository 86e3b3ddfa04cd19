// The angles of the rotary position embedding (RoPE). models/rope.py computes its frequencies.
#pragma once

#include <vector>

namespace specrace {

struct CosineSine {
  double cosine, sine;
};

// The series is written out because libm's last bit differs between systems. It is accurate for any position's angle.
inline CosineSine cosine_sine(double angle) {
  // 2 pi is split so that products are exact.
  constexpr double kTurnHigh = 0x1.921fb5p2, kTurnLow = 0x1.110b4611a6263p-24;
  const double turns = angle / (kTurnHigh + kTurnLow) + 0x1.8p52 - 0x1.8p52;
  const double x = (angle - turns * kTurnHigh - turns * kTurnLow) / 4, square = x * x;
  double cosine = 1, sine = 1;
#pragma GCC unroll 8
  for (int n = 12; n > 0; n -= 2) {
    cosine = 1 - cosine * square * (1.0 / (n * (n - 1)));
    sine = 1 - sine * square * (1.0 / (n * (n + 1)));
  }
  CosineSine result{cosine, sine * x};
  for (int doubling = 0; doubling < 2; ++doubling) {
    result = {1 - 2 * result.sine * result.sine, 2 * result.sine * result.cosine};
  }
  return result;
}

struct Rope {
  std::vector<float> frequencies;  // There is one for each pair of dimensions that turns, in radians per position.
  float scale;                     // The factor for the cosines and sines.

  bool operator==(const Rope&) const = default;
  size_t size() const { return 2 * frequencies.size(); }

  // Writes size() values: the cosines, and then the sines.
  void write_angles(int position, float* angles) const {
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const auto [cosine, sine] = cosine_sine(float(position) * frequencies[i]);
      angles[i] = float(cosine) * scale;
      angles[i + frequencies.size()] = float(sine) * scale;
    }
  }
};

}  // namespace specrace
