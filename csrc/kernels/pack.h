// Packs a checkpoint's rows into panels, quantising them if asked, and unpacks single rows for embedding look-ups.

// Copies one block's worth of the stored rows, in units of T, so that each row becomes a lane.
template <class T>
INLINE void transpose(const StoredRows& rows, int block, int element_size, std::byte* result) {
  const int num_columns = smaller(kBlock, rows.num_columns - block * kBlock);
  const int num_units = kBlock * element_size / sizeof(T);
  for (int output = 0; output < kBlock; ++output) {
    T units[kBlock] = {};
    if (output < rows.num_rows) {
      const std::byte* from = rows.data + (size_t(output) * rows.num_columns + block * kBlock) * element_size;
      num_columns == kBlock ? __builtin_memcpy(units, from, kBlock * element_size)
                            : __builtin_memcpy(units, from, num_columns * element_size);
    }
    UNROLL for (int i = 0; i < num_units; ++i) store(result + (i * kBlock + output) * sizeof(T), units[i]);
  }
}

void pack_as_stored(const StoredRows& rows, int block, std::byte* result) {
  if (rows.format == Format::f32) return transpose<uint32_t>(rows, block, 4, result);
  if (rows.format == Format::f16) return transpose<uint16_t>(rows, block, 2, result);
  transpose<uint32_t>(rows, block, 2, result);
}

// Returns the weights that one input has for a vector of outputs, in a block of f32, f16 or bf16.
INLINE F32 weights_at(Format format, const std::byte* block, int k, int column) {
  if (format == Format::f32) return load<F32>(block + 4 * (k * kBlock + column));
  if (format == Format::f16) return load_half(block + 2 * (k * kBlock + column));
  const U32 pairs = load<U32>(block + 4 * (k / 2 * kBlock + column));
  return (F32)(k % 2 ? pairs & 0xffff0000 : pairs << 16);
}

INLINE F32 reciprocal_or_zero(F32 x) { return x == 0 ? F32{} : 1 / x; }

INLINE F32 nearest_quant(F32 scaled, float lowest, float highest) {
  return nearest_integer(smaller(larger(scaled, splat(lowest)), splat(highest)));
}

// Sixteen values are so few that the scale is worth a search. Try some, refit each by least squares, and keep the one
// that leaves the least error. Errors count by the square of their weight: clipping the large ones costs a model far
// more than their share of the plain error suggests.
INLINE F32 best_q4_scale(const F32 (&weights)[kBlock], F32 extreme) {
  F32 best_scale = extreme * -0.125f, best_fit = {};
  const F32 inverse = reciprocal_or_zero(extreme);
  for (float max_quant = 7; max_quant <= 9; max_quant += 0.5f) {
    F32 overlap = {}, energy = {};
    for (const F32& weight : weights) {
      const F32 ratio = weight * inverse, quant = nearest_quant(ratio * -max_quant, -8, 7);
      const F32 weighted = quant * ratio * ratio;
      overlap = fma(weighted, weight, overlap);
      energy = fma(weighted, quant, energy);
    }
    const F32 scale = overlap * reciprocal_or_zero(energy), fit = scale * overlap;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = larger(best_fit, fit);
  }
  return best_scale;
}

void quantize(const F32 (&weights)[kBlock], Format format, std::byte* block, int column) {
  const bool nibbles = format == Format::q4_0;
  F32 extreme = {};
  for (const F32& weight : weights) {
    extreme = ((I32)weight & 0x7fffffff) > ((I32)extreme & 0x7fffffff) ? weight : extreme;  // A NaN is the largest.
  }
  std::byte* scales = block + 2 * column;
  store_half(scales, nibbles ? best_q4_scale(weights, extreme) : extreme * (1.f / 127));
  const F32 inverse = reciprocal_or_zero(load_half(scales));

  const int per_lane = nibbles ? 8 : 4;
  for (int first = 0; first < kBlock; first += per_lane) {
    U32 lanes = {};
    for (int k = 0; k < per_lane; ++k) {
      const F32 scaled = weights[first + k] * inverse;
      const F32 quant = nibbles ? nearest_quant(scaled, -8, 7) + 8 : nearest_quant(scaled, -127, 127) + 128;
      lanes |= ((U32)(quant + kRounder) & (nibbles ? 15 : 255)) << (8 * (k % 4) + (k & 4));
    }
    store(block + quants_at(layout_of(format), 0) + first / per_lane * kWordBytes + 4 * column, lanes);
  }
}

// The panel's format is the stored one, f32, q8_0 or q4_0.
void pack(const StoredRows& rows, const Panel& panel) {
  for (int b = 0; b < panel.num_blocks; ++b) {
    std::byte* block = panel.data + b * block_bytes(panel.format);
    if (panel.format == rows.format) {
      pack_as_stored(rows, b, block);
      continue;
    }
    std::byte stored[block_bytes(Format::f32)];
    pack_as_stored(rows, b, stored);
    for (int column = 0; column < kBlock; column += kLanes) {
      F32 weights[kBlock];
      UNROLL for (int k = 0; k < kBlock; ++k) weights[k] = weights_at(rows.format, stored, k, column);
      if (panel.format != Format::f32) {
        quantize(weights, panel.format, block, column);
      } else {
        for (int k = 0; k < kBlock; ++k) store(block + 4 * (k * kBlock + column), weights[k]);
      }
    }
  }
}

void unpack(const Panel& panel, int output, float* weights) {
  const int lane = output % kLanes, column = output - lane;
  with_format(panel.format, [&]<class F>(F) {
    constexpr int kGroup = blocks_per_group(F::kFormat);
    for (int b = 0; b < panel.num_blocks; b += kGroup) {
      const std::byte* group = panel.data + b * block_bytes(F::kFormat);
      NO_UNROLL for (int k = 0; k < kGroup * kBlock; ++k) {
        if constexpr (is_quantized(F::kFormat)) {
          weights[b * kBlock + k] = F::weights(group, k, column)[lane];
        } else {
          weights[b * kBlock + k] = weights_at(F::kFormat, group, k, column)[lane];
        }
      }
    }
  });
}
