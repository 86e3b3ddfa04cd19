#include "layers/matrix.h"

#include <algorithm>
#include <cstring>

#include "runtime/cpu.h"

namespace specrace {

Matrix::Matrix(Arena& arena, Format format, int num_outputs, int num_inputs, std::vector<float> bias,
               bool is_compressed)
    : format(format), num_outputs(num_outputs), num_inputs(num_inputs), bias_(std::move(bias)) {
  require(std::min(num_outputs, num_inputs) > 0 && std::max(num_outputs, num_inputs) < 1 << 24,
          "each side of a matrix must be from 1 to 2^24 - 1");
  require(blocks_for(num_inputs) % blocks_per_group(format) == 0, "a row must be whole groups of blocks");
  require(bias_.empty() || int(bias_.size()) == num_outputs, "a bias must have one value per output");
  if (!bias_.empty()) bias_.resize(padded(num_outputs));
  require(!is_compressed || format == Format::bf16, "only bf16 can be compressed");
  if (is_compressed) compressed_.reset(new CompressedPanels{arena, std::vector<Memory>(num_panels())});
  else memory_ = arena.take(num_panels() * panel_bytes());
}

void Matrix::require_whole_panels(int first_output, int num_rows) const {
  require(first_output >= 0 && num_rows <= num_outputs - first_output, "rows lie outside the matrix");
  const bool reaches_end = first_output + num_rows == num_outputs;
  require(first_output % kBlock == 0 && (reaches_end || num_rows % kBlock == 0), "rows must be whole panels");
}

// Returns the rows of one panel, from `first` on.
static StoredRows panel_rows(const StoredRows& rows, int first) {
  const size_t row_bytes = size_t(rows.num_columns) * float_bytes(rows.format);
  return {rows.format, rows.data + first * row_bytes, std::min(kBlock, rows.num_rows - first), rows.num_columns};
}

void Matrix::fill(const Kernels& kernels, int first_output, const StoredRows& rows) {
  require_whole_panels(first_output, rows.num_rows);
  require(rows.num_columns == num_inputs, "rows have the wrong length");
  require(format == rows.format || format == Format::f32 || format == Format::q8_0 || format == Format::q4_0,
          "floats can be converted only to f32, q8_0 and q4_0");
  if (compressed_) return fill_compressed(kernels, first_output / kBlock, rows);

  const FlushDenormals flush;
  for (int row = 0; row < rows.num_rows; row += kBlock) {
    kernels.pack(panel_rows(rows, row), panel((first_output + row) / kBlock));
  }
}

// The panels are packed aside and then moved together, so that they lie end to end although other threads fill others.
void Matrix::fill_compressed(const Kernels& kernels, int first_panel, const StoredRows& rows) {
  const int count = blocks_for(rows.num_rows), num_blocks = blocks_for(num_inputs);
  static thread_local std::vector<std::byte> packed;
  packed.resize(std::max(packed.size(), count * (compressed_header_bytes(num_blocks) + panel_bytes())));
  std::vector<size_t> starts{0};
  for (int i = 0; i < count; ++i) {
    const Panel room{format, packed.data() + starts[i], num_blocks};
    starts.push_back(starts[i] + kernels.pack_compressed(panel_rows(rows, i * kBlock), room));
  }
  const Memory memory = compressed_->arena.take(starts.back());
  std::copy_n(packed.data(), starts.back(), memory.get());
  for (int i = 0; i < count; ++i) compressed_->panels[first_panel + i] = Memory(memory, memory.get() + starts[i]);
  compressed_->num_bytes += starts.back();
}

// Writes one output's lane of a plane: kBits bits of each of a block's quants, from bit `lowest` up.
template <int kBits>
static void store_plane(const uint8_t* quants, int lowest, std::byte* lane) {
  constexpr int kQuadsPerWord = 8 / kBits;
  constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1);
  for (int word = 0; word < kBits; ++word) {
    uint32_t packed = 0;
    for (int i = 0; i < kQuadsPerWord; ++i) {
      uint32_t quad;
      std::memcpy(&quad, quants + 4 * (word * kQuadsPerWord + i), 4);
      packed |= (quad >> lowest & kMask) << i * kBits;
    }
    std::memcpy(lane + word * kWordBytes, &packed, 4);
  }
}

static void store_quants(QuantLayout layout, const uint8_t* quants, std::byte* lane) {
  std::byte* high_lane = lane + layout.low_bits * kWordBytes;
  if (layout.low_bits == 8) store_plane<8>(quants, 0, lane);
  if (layout.low_bits == 4) store_plane<4>(quants, 0, lane);
  if (layout.low_bits == 2) store_plane<2>(quants, 0, lane);
  if (layout.high_bits == 2) store_plane<2>(quants, layout.low_bits, high_lane);
  if (layout.high_bits == 1) store_plane<1>(quants, layout.low_bits, high_lane);
}

// Returns the nibble that stands for an odd multiplier.
static uint32_t nibble_of(int8_t multiplier) { return multiplier >> 1 & 15; }

static void store_multipliers(const QuantLayout& layout, const int8_t* multipliers, std::byte* lane) {
  const int count = num_multipliers(layout);
  if (layout.multipliers == kInBytes) {
    for (int i = 0; i < count; ++i) lane[i * kBlock] = std::byte(multipliers[i]);
  } else if (layout.multipliers == kInNibbles) {
    for (int i = 0; i < count; i += 2) {
      lane[i / 2 * kBlock] = std::byte(nibble_of(multipliers[i]) | nibble_of(multipliers[i + 1]) << 4);
    }
  }
}

// Writes one output's lanes of a block whose multiplier is kInSigns. The first sign of every eight is not read, since
// the other seven imply it.
static void store_with_multiplier(const uint8_t* quants, int8_t multiplier, std::byte* lane) {
  store_plane<2>(quants, 0, lane);
  uint32_t signs = 0;
  for (unsigned i = 0; i < kBlock / 4; ++i) {
    uint32_t quad;
    std::memcpy(&quad, quants + 4 * i, 4);
    signs |= (quad >> 2 & 0x01010101u) << sign_bit_of(i);
  }
  uint32_t stored = (signs & ~15u) | nibble_of(multiplier);
  for (const int shift : {4, 8, 16}) stored ^= stored << shift;  // Each nibble becomes the XOR of all up to it.
  std::memcpy(lane + 2 * kWordBytes, &stored, 4);
}

// Bits are only moved here, so every instruction set shares the code.
void Matrix::fill(int first_output, const QuantizedRows& rows) {
  require_whole_panels(first_output, rows.num_rows);
  require(is_quantized(format) && num_inputs % kBlock == 0, "quants need a quantised format and whole blocks");
  const QuantLayout layout = layout_of(format);
  const size_t groups_per_row = blocks_for(num_inputs) / layout.blocks_per_group;
  const size_t num_groups = rows.num_rows * groups_per_row, group_bytes = panel_bytes() / groups_per_row;
  require(rows.quants.size() == size_t(rows.num_rows) * num_inputs &&
              rows.factors.size() == num_groups * layout.num_terms &&
              rows.multipliers.size() == num_groups * num_multipliers(layout),
          "the parts of the rows do not fit the format");

  if (rows.num_rows % kBlock) std::memset(panel(num_panels() - 1).data, 0, panel_bytes());
  const size_t first_quants = quants_at(layout, 0), quant_bytes = quants_at(layout, 1) - first_quants;
  const uint8_t* quants = rows.quants.data();
  const uint16_t* factors = rows.factors.data();
  const int8_t* multipliers = rows.multipliers.data();
  for (int output = first_output; output < first_output + rows.num_rows; ++output) {
    const int column = output % kBlock;
    std::byte* group = panel(output / kBlock).data;
    for (size_t count = 0; count < groups_per_row; ++count, group += group_bytes) {
      for (int term = 0; term < layout.num_terms; ++term, ++factors) {
        std::memcpy(group + 2 * (term * kBlock + column), factors, 2);
      }
      store_multipliers(layout, multipliers, group + multipliers_at(layout) + column);
      std::byte* lane = group + first_quants + 4 * column;
      for (int block = 0; block < layout.blocks_per_group; ++block, quants += kBlock, lane += quant_bytes) {
        if (layout.multipliers == kInSigns) store_with_multiplier(quants, multipliers[block], lane);
        else store_quants(layout, quants, lane);
      }
      multipliers += num_multipliers(layout);
    }
  }
}

void Matrix::multiply(const Kernels& kernels, int panel_index, const Activations& inputs, float* sums) const {
  if (bias_.empty()) {
    std::fill_n(sums, inputs.num_rows * kBlock, 0.f);
  } else {
    const float* bias = &bias_[panel_index * kBlock];
    for (int row = 0; row < inputs.num_rows; ++row) std::copy_n(bias, kBlock, sums + row * kBlock);
  }
  (compressed_ ? kernels.multiply_compressed : kernels.multiply)(panel(panel_index), inputs, sums);
}

}  // namespace specrace
