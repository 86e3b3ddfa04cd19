// Reading weights in the CPU's layout, which csrc/kernels/weight_formats.h describes. A Format is a row of its table.
//
// A Format is always a constant and these functions are always inlined, so the compiler keeps only that format's code.
// A word holds a lane for each of a panel's 32 outputs, so threads that take neighbouring outputs read adjacent memory.

typedef struct {
  uint float_bytes, low_bits, high_bits, zero, num_terms, runs_per_block, blocks_per_group;
  uint has_bf16_factors;  // A float format with this is bf16.
  uint multipliers, divisor, has_table, table[4];
} Format;

enum { kInBytes, kInNibbles, kInSigns };

typedef GLOBAL const uchar* Bytes;

FUNCTION uint multipliers_at(const Format f) { return f.num_terms * 2 * 32; }

FUNCTION uint quants_at(const Format f, uint block) {
  const uint num_multipliers = f.blocks_per_group == 1 ? 0 : f.num_terms * f.runs_per_block * f.blocks_per_group;
  const uint multiplier_bits = f.multipliers == kInBytes ? 8 : f.multipliers == kInNibbles ? 4 : 0;
  return multipliers_at(f) + num_multipliers * multiplier_bits / 8 * 32 + block * (f.low_bits + f.high_bits) * 128;
}

FUNCTION uint group_bytes(const Format f) {
  return f.float_bytes ? 32 * 32 * f.float_bytes : quants_at(f, f.blocks_per_group);
}

FUNCTION Bytes panel_of(const Format f, Bytes matrix, uint num_blocks, uint panel) {
  return matrix + (size_t)panel * (num_blocks / f.blocks_per_group) * group_bytes(f);
}

FUNCTION Bytes group_of(const Format f, Bytes panel, uint block) {
  return panel + block / f.blocks_per_group * group_bytes(f);
}

FUNCTION uint quad_in_plane(Bytes plane, uint bits, uint quad, uint output) {
  const uint word = ((GLOBAL const uint*)plane)[quad * bits / 8 * 32 + output];
  return word >> quad * bits % 8 & 0x01010101u * ((1u << bits) - 1);
}

// Returns an output's lane of a block's plane of high bits, which holds its signs and its multiplier in kInSigns.
FUNCTION uint lane_of_signs(const Format f, Bytes panel, uint block, uint output) {
  const Bytes planes = group_of(f, panel, block) + quants_at(f, block % f.blocks_per_group);
  return ((GLOBAL const uint*)planes)[f.low_bits * 32 + output];
}

// Returns four successive weights of one output, as signed bytes that a run's scale multiplies.
FUNCTION uint quad_of(const Format f, Bytes panel, uint block, uint quad, uint output) {
  const Bytes planes = group_of(f, panel, block) + quants_at(f, block % f.blocks_per_group);
  uint quants = quad_in_plane(planes, f.low_bits, quad, output);
  if (f.multipliers == kInSigns) {
    const uint lane = lane_of_signs(f, panel, block, output), signs = lane ^ (lane << 4 | lane >> 28);
    quants |= (signs >> (quad / 2 + quad % 2 * 4) & 0x01010101u) << f.low_bits;
  } else if (f.high_bits) {
    quants |= quad_in_plane(planes + f.low_bits * 128, f.high_bits, quad, output) << f.low_bits;
  }
  if (f.has_table) return look_up_bytes(f.table, quants);
  return f.zero ? (quants + 0x01010101u * (128 - f.zero)) ^ 0x80808080u : quants;
}

// Term 0 of a run is its scale, and term 1 its minimum. `run` counts within the block.
FUNCTION float term_of(const Format f, Bytes panel, uint block, uint run, uint term, uint output) {
  const Bytes group = group_of(f, panel, block);
  const ushort bits = ((GLOBAL const ushort*)group)[term * 32 + output];
  const float factor = f.has_bf16_factors ? as_float((uint)bits << 16) : from_half(bits);
  if (f.blocks_per_group == 1) return factor;
  const uint index = (term * f.blocks_per_group + block % f.blocks_per_group) * f.runs_per_block + run;
  const Bytes stored = group + multipliers_at(f) + output;
  if (f.multipliers == kInBytes) return factor * (float)((GLOBAL const signed char*)stored)[index * 32];
  const uint nibble = f.multipliers == kInSigns ? lane_of_signs(f, panel, block, output)
                                                : (uint)stored[index / 2 * 32] >> index % 2 * 4;
  return factor * ((float)(2 * (nibble & 15) + 1) * (1.f / (float)f.divisor));
}

// Returns the value of a weight in any format. `input` counts within the block.
FUNCTION float weight_of(const Format f, Bytes panel, uint block, uint input, uint output) {
  const Bytes group = group_of(f, panel, block);
  if (f.float_bytes == 4) return ((GLOBAL const float*)group)[input * 32 + output];
  if (f.float_bytes && !f.has_bf16_factors) return from_half(((GLOBAL const ushort*)group)[input * 32 + output]);
  if (f.float_bytes) {
    const uint pair = ((GLOBAL const uint*)group)[input / 2 * 32 + output];
    return as_float(input % 2 ? pair & 0xffff0000 : pair << 16);
  }
  const uint run = input * f.runs_per_block / 32;
  const signed char quant = (signed char)(quad_of(f, panel, block, input / 4, output) >> input % 4 * 8);
  const float scaled = (float)quant * term_of(f, panel, block, run, 0, output);
  return f.num_terms == 2 ? scaled + term_of(f, panel, block, run, 1, output) : scaled;
}
