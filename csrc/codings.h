// The weight formats, and how the integer ones lie in memory.
//
// Every function here is static: the linker could otherwise pick the AVX-512 copy of it for every caller.
#pragma once

#include <cstddef>

namespace specrace {

// Matrices are cut into panels of 32 outputs, and panels into blocks of 32 inputs. Edges are padded with zeros.
constexpr int kBlock = 32;

// Within a block, the weights of one output lie in one 32-bit lane (16 bits for f16), so no sum crosses lanes.
enum class Format {
  f32,   // [32 inputs][32 outputs]
  f16,   // [32 inputs][32 outputs]
  bf16,  // [16 pairs of inputs][32 outputs][2]
  // The rest are integers, as Coding describes. We quantise to the first two; the others come ready-made.
  q8, q4, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k,
};

// A weight is (level - zero) * step, plus a minimum if there are two terms. Step and minimum hold for a run of inputs.
// Each is an fp16 factor, times a signed byte where several blocks share the factor.
//
// Those blocks form a group, which lies in memory as
//   factors      [term][32 outputs] fp16
//   multipliers  a plane of 8 bits: [term][run], or nothing if the group is one block
//   levels       for each block, a plane of their low bits, then one of their high bits
// A plane of n bits is [word][32 outputs][4 bytes]. Each byte holds n bits of 8 / n successive quads of values, so
// one shift and one mask leave a quad in every lane, ready for a dot product.
struct Coding {
  int low_bits, high_bits, zero;
  int num_terms, runs_per_block, blocks_per_group;
};

constexpr Coding kCodings[] = {
    {8, 0, 128, 1, 1, 1},  // q8
    {4, 0, 8, 1, 1, 1},    // q4
    {4, 0, 0, 2, 1, 1},    // q4_1
    {4, 1, 16, 1, 1, 1},   // q5_0
    {4, 1, 0, 2, 1, 1},    // q5_1
    {2, 0, 0, 2, 2, 8},    // q2_k
    {2, 1, 4, 1, 2, 8},    // q3_k
    {4, 0, 0, 2, 1, 8},    // q4_k
    {4, 1, 0, 2, 1, 8},    // q5_k
    {4, 2, 32, 1, 2, 8},   // q6_k
};

constexpr size_t kWordBytes = 4 * kBlock;  // of a plane

static constexpr bool is_integer(Format format) { return format >= Format::q8; }
static constexpr Coding coding_of(Format format) { return kCodings[int(format) - int(Format::q8)]; }

// Per output and group.
static constexpr int num_multipliers(Coding c) {
  return c.blocks_per_group == 1 ? 0 : c.num_terms * c.runs_per_block * c.blocks_per_group;
}

// Places in a group, in bytes.
static constexpr size_t multipliers_at(Coding c) { return c.num_terms * 2 * kBlock; }
static constexpr size_t levels_at(Coding c, int block) {
  return multipliers_at(c) + num_multipliers(c) * kBlock + block * (c.low_bits + c.high_bits) * kWordBytes;
}

static constexpr int blocks_per_group(Format format) {
  return is_integer(format) ? coding_of(format).blocks_per_group : 1;
}

// With its share of what the group has in common.
static constexpr size_t block_bytes(Format format) {
  if (!is_integer(format)) return kBlock * kBlock * (format == Format::f32 ? 4 : 2);
  return levels_at(coding_of(format), blocks_per_group(format)) / blocks_per_group(format);
}

// Whether one encoding of the activations serves both.
static constexpr bool take_same_inputs(Format a, Format b) { return a == b || (is_integer(a) && is_integer(b)); }

}  // namespace specrace
