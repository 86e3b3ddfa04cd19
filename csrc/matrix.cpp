#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "cpu.h"

namespace specrace {

Matrix::Matrix(Arena& arena, Format format, int num_outputs, int num_inputs, std::vector<float> bias)
    : format(format), num_outputs(num_outputs), num_inputs(num_inputs), bias_(std::move(bias)) {
  require(std::min(num_outputs, num_inputs) > 0 && std::max(num_outputs, num_inputs) < 1 << 24, "matrix size");
  require(blocks_for(num_inputs) % blocks_per_group(format) == 0, "rows must be whole groups");
  require(bias_.empty() || int(bias_.size()) == num_outputs, "a bias has one value per output");
  if (!bias_.empty()) bias_.resize(padded(num_outputs));
  memory_ = arena.take(num_panels() * panel_bytes());
}

void Matrix::require_whole_panels(int first_output, int num_rows) const {
  require(first_output >= 0 && num_rows <= num_outputs - first_output, "rows lie outside the matrix");
  const bool reaches_end = first_output + num_rows == num_outputs;
  require(first_output % kBlock == 0 && (reaches_end || num_rows % kBlock == 0), "rows must be whole panels");
}

void Matrix::fill(const Kernels& kernels, int first_output, const StoredRows& rows) {
  require_whole_panels(first_output, rows.num_rows);
  require(rows.num_columns == num_inputs, "rows have the wrong length");
  require(format <= Format::q4, "floats are quantised only to q8 and q4");
  require(format == rows.format || (format != Format::f16 && format != Format::bf16), "16-bit weights stay as stored");

  const FlushDenormals flush;
  const size_t row_bytes = size_t(num_inputs) * (rows.format == Format::f32 ? 4 : 2);
  for (int row = 0; row < rows.num_rows; row += kBlock) {
    const StoredRows part{rows.format, rows.data + row * row_bytes, std::min(kBlock, rows.num_rows - row), num_inputs};
    kernels.pack(part, panel((first_output + row) / kBlock));
  }
}

// Writes one output's lane of a plane: kBits bits of each of a block's levels, from bit `lowest` up.
template <int kBits>
static void store_plane(const uint8_t* levels, int lowest, std::byte* lane) {
  constexpr int kQuadsPerWord = 8 / kBits;
  constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1);
  for (int word = 0; word < kBits; ++word) {
    uint32_t packed = 0;
    for (int i = 0; i < kQuadsPerWord; ++i) {
      uint32_t quad;
      std::memcpy(&quad, levels + 4 * (word * kQuadsPerWord + i), 4);
      packed |= (quad >> lowest & kMask) << i * kBits;
    }
    std::memcpy(lane + word * kWordBytes, &packed, 4);
  }
}

static void store_levels(Coding coding, const uint8_t* levels, std::byte* lane) {
  std::byte* high_lane = lane + coding.low_bits * kWordBytes;
  if (coding.low_bits == 8) store_plane<8>(levels, 0, lane);
  if (coding.low_bits == 4) store_plane<4>(levels, 0, lane);
  if (coding.low_bits == 2) store_plane<2>(levels, 0, lane);
  if (coding.high_bits == 2) store_plane<2>(levels, coding.low_bits, high_lane);
  if (coding.high_bits == 1) store_plane<1>(levels, coding.low_bits, high_lane);
}

// Bits are only moved here, so every instruction set shares the code.
void Matrix::fill(int first_output, const QuantizedRows& rows) {
  require_whole_panels(first_output, rows.num_rows);
  require(is_integer(format) && num_inputs % kBlock == 0, "levels need an integer format and whole blocks");
  const Coding coding = coding_of(format);
  const size_t groups_per_row = blocks_for(num_inputs) / coding.blocks_per_group;
  const size_t num_groups = rows.num_rows * groups_per_row, group_bytes = panel_bytes() / groups_per_row;
  require(rows.levels.size() == size_t(rows.num_rows) * num_inputs &&
              rows.factors.size() == num_groups * coding.num_terms &&
              rows.multipliers.size() == num_groups * num_multipliers(coding),
          "the parts of the rows do not fit the format");

  if (rows.num_rows % kBlock) std::memset(panel(num_panels() - 1).data, 0, panel_bytes());
  const uint8_t* levels = rows.levels.data();
  const uint16_t* factors = rows.factors.data();
  const int8_t* multipliers = rows.multipliers.data();
  for (int output = first_output; output < first_output + rows.num_rows; ++output) {
    const int column = output % kBlock;
    std::byte* group = panel(output / kBlock).data;
    for (size_t count = 0; count < groups_per_row; ++count, group += group_bytes) {
      for (int term = 0; term < coding.num_terms; ++term, ++factors) {
        std::memcpy(group + 2 * (term * kBlock + column), factors, 2);
      }
      for (int word = 0; word < num_multipliers(coding) / 4; ++word, multipliers += 4) {
        std::memcpy(group + multipliers_at(coding) + word * kWordBytes + 4 * column, multipliers, 4);
      }
      for (int block = 0; block < coding.blocks_per_group; ++block, levels += kBlock) {
        store_levels(coding, levels, group + levels_at(coding, block) + 4 * column);
      }
    }
  }
}

void Matrix::multiply(const Kernels& kernels, int panel_index, const Inputs& inputs, float* sums) const {
  if (bias_.empty()) {
    std::fill_n(sums, inputs.num_rows * kBlock, 0.f);
  } else {
    const float* bias = &bias_[panel_index * kBlock];
    for (int row = 0; row < inputs.num_rows; ++row) std::copy_n(bias, kBlock, sums + row * kBlock);
  }
  kernels.multiply(panel(panel_index), inputs, sums);
}

}  // namespace specrace
