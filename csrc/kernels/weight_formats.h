// The table of weight formats, and how the quantised ones lie in memory.
//
// Every function here is static, because the linker could otherwise pick the AVX-512 copy of it for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specrace {

// Matrices are cut into panels of 32 outputs, and panels into blocks of 32 inputs. Edges are padded with zeros.
// Within a block, the weights of one output lie in one 32-bit lane (16 bits for f16), so no sum crosses lanes.
constexpr int kBlock = 32;
constexpr size_t kWordBytes = 4 * kBlock;  // A word holds one lane for each output.
static constexpr int blocks_for(int size) { return (size + kBlock - 1) / kBlock; }
static constexpr int padded(int size) { return blocks_for(size) * kBlock; }

// Some formats space their values unevenly, and store each weight as an index into a table.
struct LookupTable {
  int size = 0;
  int8_t values[16] = {};
};
constexpr LookupTable kIq4Table = {16, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr LookupTable kFp4Table = {16, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};  // E2M1, doubled
// In the next three, the top bit of an index is the sign.
constexpr LookupTable kIq3STable = {16, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
constexpr LookupTable kIq3XxsTable = {16, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
constexpr LookupTable kIq2Table = {8, {8, 25, 43, 0, -8, -25, -43, 0}};

// How a group stores its multipliers. Those of IQ2 and IQ3 are odd and below 32, so a nibble n stands for 2n + 1.
enum Multipliers {
  kInBytes,    // They lie as [term][run][32 outputs] signed bytes.
  kInNibbles,  // They lie as [pair of runs][32 outputs] bytes, with the even run in the low nibble.
  // Every eight weights have an even number of minus signs, which leaves room for a block's nibble in its plane of high
  // bits. A lane of that plane has the nibble at the bottom. XORed with its own rotation left by four bits, the lane
  // gives the signs, where those of a quad are the bit `sign_bit_of(quad)` of each byte.
  kInSigns,
};
static constexpr unsigned sign_bit_of(unsigned quad) { return quad / 2 + quad % 2 * 4; }

// A quantised weight is (quant - zero) * scale, plus a minimum if there are two terms. The scale and the minimum hold
// for a run of inputs. Each is an fp16 factor, times a multiplier where several blocks share the factor.
//
// With a table, the quant is table[index] + zero, where the zero is the least of 16, 64 and 128 that keeps all quants
// below twice the zero.
// MXFP4's scales run from 2^-128 to 2^127, so its factors are bf16. The two smallest are denormals, which are flushed
// like any other, so the weights of such a block (all below 10^-37) count as zero.
//
// The blocks that share a factor form a group (ggml's super-block), which lies in memory as
//   factors      [term][32 outputs] fp16 or bf16
//   multipliers  as `Multipliers` says, or nothing if the group is one block
//   quants       for each block, a plane of their low bits, then one of their high bits; indices lie likewise
// A plane of n bits is [word][32 outputs][4 bytes]. Each byte holds n bits of 8 / n successive quads of values, so
// one shift and one mask leave a quad in every lane, ready for a dot product.
struct QuantLayout {
  int low_bits = 0, high_bits = 0, zero = 0, num_terms = 0, runs_per_block = 0, blocks_per_group = 1;
  LookupTable table = {};
  bool has_bf16_factors = false;
  Multipliers multipliers = kInBytes;
  int divisor = 1;  // A multiplier that is stored as a nibble is divided by this power of two.
};

// A row has the format's name as in GGUF, the bytes of one weight if it is a float, and otherwise its QuantLayout.
// The enum, the kernels' dispatch and the Python binding are all made from these rows, whose order means nothing.
// clang-format off
#define SPECRACE_WEIGHT_FORMATS(ROW)                                            \
  ROW(f32,  4, {}) /* A block is [32 inputs][32 outputs], as in f16. */         \
  ROW(f16,  2, {})                                                              \
  ROW(bf16, 2, {}) /* A block is [16 pairs of inputs][32 outputs][2]. */        \
  ROW(q8_0, 0, {8, 0, 128, 1, 1, 1})                                            \
  ROW(q4_0, 0, {4, 0,   8, 1, 1, 1})                                            \
  ROW(q4_1, 0, {4, 0,   0, 2, 1, 1})                                            \
  ROW(q5_0, 0, {4, 1,  16, 1, 1, 1})                                            \
  ROW(q5_1, 0, {4, 1,   0, 2, 1, 1})                                            \
  ROW(q2_k, 0, {2, 0,   0, 2, 2, 8})                                            \
  ROW(q3_k, 0, {2, 1,   4, 1, 2, 8})                                            \
  ROW(q4_k, 0, {4, 0,   0, 2, 1, 8})                                            \
  ROW(q5_k, 0, {4, 1,   0, 2, 1, 8})                                            \
  ROW(q6_k, 0, {4, 2,  32, 1, 2, 8})                                            \
  ROW(iq4_nl, 0, {4, 0, 128, 1, 1, 1, kIq4Table})                               \
  ROW(iq4_xs, 0, {4, 0, 128, 1, 1, 8, kIq4Table})                               \
  ROW(mxfp4,  0, {4, 0,  16, 1, 1, 1, kFp4Table, true})                         \
  ROW(iq3_s,   0, {4, 0, 16, 1, 1, 8, kIq3STable,   false, kInNibbles, 1})      \
  ROW(iq3_xxs, 0, {4, 0, 64, 1, 1, 8, kIq3XxsTable, false, kInNibbles, 4})      \
  ROW(iq2_s,   0, {2, 1, 64, 1, 2, 8, kIq2Table,    false, kInNibbles, 8})      \
  ROW(iq2_xs,  0, {2, 1, 64, 1, 2, 8, kIq2Table,    false, kInNibbles, 8})      \
  ROW(iq2_xxs, 0, {2, 1, 64, 1, 1, 8, kIq2Table,    false, kInSigns,   8})
// clang-format on

#define SPECRACE_ENUMERATOR(name, ...) name,
enum class Format { SPECRACE_WEIGHT_FORMATS(SPECRACE_ENUMERATOR) };

struct FormatInfo {
  Format format;
  const char* name;
  int float_bytes;
  QuantLayout layout;
};
#define SPECRACE_FORMAT_INFO(name, ...) {Format::name, #name, __VA_ARGS__},
constexpr FormatInfo kFormats[] = {SPECRACE_WEIGHT_FORMATS(SPECRACE_FORMAT_INFO)};

static constexpr int float_bytes(Format format) { return kFormats[int(format)].float_bytes; }
static constexpr bool is_quantized(Format format) { return float_bytes(format) == 0; }
static constexpr QuantLayout layout_of(Format format) { return kFormats[int(format)].layout; }
static constexpr int blocks_per_group(Format format) { return layout_of(format).blocks_per_group; }

// Returns how many multipliers one output has in one group.
static constexpr int num_multipliers(QuantLayout q) {
  return q.blocks_per_group == 1 ? 0 : q.num_terms * q.runs_per_block * q.blocks_per_group;
}

// The next two functions return offsets within a group, in bytes.
static constexpr size_t multipliers_at(QuantLayout q) { return q.num_terms * 2 * kBlock; }
static constexpr size_t quants_at(QuantLayout q, int block) {
  const int multiplier_bits = q.multipliers == kInBytes ? 8 : q.multipliers == kInNibbles ? 4 : 0;
  return multipliers_at(q) + num_multipliers(q) * multiplier_bits / 8 * kBlock +
         block * (q.low_bits + q.high_bits) * kWordBytes;
}

// Returns the size of a block, including its share of the group's factors and multipliers.
static constexpr size_t block_bytes(Format format) {
  if (!is_quantized(format)) return kBlock * kBlock * float_bytes(format);
  return quants_at(layout_of(format), blocks_per_group(format)) / blocks_per_group(format);
}

// A compressed bf16 panel starts with a byte for each block.
static constexpr size_t compressed_header_bytes(int num_blocks) { return (num_blocks + 63) / 64 * 64; }

// Returns whether activations that were quantised for one format also serve the other.
static constexpr bool take_same_activations(Format a, Format b) {
  return a == b || (is_quantized(a) && is_quantized(b));
}

}  // namespace specrace
