// Checks that every kernel set gives the known bits. It needs no Python, so it also runs under an emulator.
//
// All inputs come from an integer generator, so they are the same on every machine. If a change is meant to alter
// the bits, copy the new digests from the output into the tables below.
#include <algorithm>
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <tuple>

#include "decoder.h"
#include "layers/sampler.h"
#include "runtime/cpu.h"

using namespace specrace;
using enum Format;

namespace {

struct Digest {
  uint64_t value = 0xcbf29ce484222325;

  void add(uint64_t word) { value = std::rotl((value ^ word) * 0x9e3779b97f4a7c15, 29); }
  void add(std::span<const float> values) {
    for (const float each : values) {
      require(!std::isnan(each), "a result is NaN, so its digest would show nothing");
      add(std::bit_cast<uint32_t>(each));
    }
  }
};

struct Random {
  uint64_t state = 1;

  uint32_t next() { return uint32_t((state = state * 6364136223846793005 + 1442695040888963407) >> 32); }
  int below(int end) { return int(next() % end); }

  // Returns the bits of a number below 2^exponent in size. Those too small to be normal in the format become denormals.
  uint32_t bits(Format format, int exponent) {
    const int num_bits = format == f32 ? 32 : 16, fraction_bits = format == f32 ? 23 : format == f16 ? 10 : 7;
    const uint32_t biased = std::max(0, exponent - 1 - below(4) + (format == f16 ? 15 : 127)), word = next();
    return (word & 1) << (num_bits - 1) | biased << fraction_bits | word >> (32 - fraction_bits);
  }

  std::vector<float> floats(int size, int exponent) {
    std::vector<float> values(size);
    for (float& value : values) value = std::bit_cast<float>(bits(f32, exponent));
    return values;
  }
};

struct Shape {
  int vocab_size, hidden_size, intermediate_size, num_heads, num_kv_heads, head_dim;
  bool biases, head_norms;
};
constexpr Shape kShapes[] = {{77, 70, 490, 6, 2, 6, true, false}, {33, 41, 50, 7, 1, 40, false, true}};
constexpr Shape kWholeGroups = {45, 256, 768, 4, 1, 64, true, false};  // Pre-quantised formats need whole groups.

// These powers of two set the size of a model's numbers.
struct Sizes {
  int embedding = 0, norms = 1, weights = -2, final_norm = 1, head = -1;
};

struct Case {
  const char* name;
  Format stored, format;
  Sizes sizes;
  uint64_t known;
  int chunk_size = 118;  // With 504, the trees cross the end of attention's second segment.
  bool is_compressed = false;
};
constexpr Case kCases[] = {
    {"f32", f32, f32, {}, 0x39d129d3b4650590},
    {"f16", f16, f16, {}, 0x18e44a83efb309a8},
    {"bf16", bf16, bf16, {}, 0x5036f9a3a0faaa2c},
    {"f32 from f16", f16, f32, {}, 0x97b65079f1623580},
    {"f32 from bf16", bf16, f32, {}, 0x5a12f391e8813f8d},
    {"q8_0 from f32", f32, q8_0, {}, 0x12a94b8a6096ebae},
    {"q8_0 from f16", f16, q8_0, {}, 0xf1a69d926286b5fd},
    {"q8_0 from bf16", bf16, q8_0, {}, 0xb4698d9c0a6cb209},
    {"q4_0 from f32", f32, q4_0, {}, 0x847d2355c647593d},
    {"q4_0 from f16", f16, q4_0, {}, 0x650e469fe4d7d5b4},
    {"q4_0 from bf16", bf16, q4_0, {}, 0x37f9f4ebd86fa55e},
    {"f32, denormal weights", f32, f32, {.final_norm = 100, .head = -124}, 0x84b82b1cd883011d},
    {"bf16, denormal weights", bf16, bf16, {.final_norm = 100, .head = -124}, 0xb37feeb8e302f48d},
    {"f16, denormal weights", f16, f16, {.norms = 11, .weights = -12}, 0x0054ae01eabd8c58},
    {"q8_0, denormal scales", f16, q8_0, {.norms = 11, .weights = -12}, 0x33062e302edcbe81},
    {"q4_0, denormal scales", f16, q4_0, {.norms = 11, .weights = -12}, 0xe64fa21badf0be7d},
    {"f32, denormal activations", f32, f32, {.final_norm = -123, .head = 100}, 0xec7e31e68106e53a},
    {"bf16, denormal activations", bf16, bf16, {.final_norm = -123, .head = 100}, 0xb22e277182c0fed9},
    {"f32, denormal sums", f32, f32, {.final_norm = -60, .head = -62}, 0x51141f8b0f59f9bd},
    {"bf16, denormal sums", bf16, bf16, {.final_norm = -60, .head = -62}, 0xc4cded1f7f63c4d1},
    {"bf16, denormal cache", bf16, bf16, {.embedding = -16, .weights = -8}, 0x57001452eef26aae},
    {"q8_0, vanishing activations", bf16, q8_0, {.final_norm = -100}, 0x2268edf4b03dff00},
    {"pre-quantised q8_0", q8_0, q8_0, {}, 0x47e75d228c8e5d5e},
    {"pre-quantised q4_0", q4_0, q4_0, {}, 0x09b6902ff879dbd5},
    {"pre-quantised q4_1", q4_1, q4_1, {}, 0xbb0c70382d3c7363},
    {"pre-quantised q5_0", q5_0, q5_0, {}, 0xf5f8d471d96d74e4},
    {"pre-quantised q5_1", q5_1, q5_1, {}, 0xa991b5fbece22b50},
    {"pre-quantised q2_k", q2_k, q2_k, {}, 0x5a5a7214322abc54},
    {"pre-quantised q3_k", q3_k, q3_k, {}, 0xe060aa8501645b2c},
    {"pre-quantised q4_k", q4_k, q4_k, {}, 0x261b9c9d1fff2eeb},
    {"pre-quantised q5_k", q5_k, q5_k, {}, 0xd5b79a4046409a55},
    {"pre-quantised q6_k", q6_k, q6_k, {}, 0x0fcdbaebf61ecac4},
    {"pre-quantised iq4_nl", iq4_nl, iq4_nl, {}, 0xbf809d0f993eb864},
    {"pre-quantised iq4_xs", iq4_xs, iq4_xs, {}, 0xe3d250a8349fd23a},
    {"pre-quantised mxfp4", mxfp4, mxfp4, {}, 0xaec1e277b0989331},
    {"pre-quantised iq3_s", iq3_s, iq3_s, {}, 0x35299707d5ef08dd},
    {"pre-quantised iq3_xxs", iq3_xxs, iq3_xxs, {}, 0x1153388044cb9027},
    {"pre-quantised iq2_s", iq2_s, iq2_s, {}, 0xe6fb9a72d9e320f7},
    {"pre-quantised iq2_xs", iq2_xs, iq2_xs, {}, 0xe6fb9a72d9e320f7},
    {"pre-quantised iq2_xxs", iq2_xxs, iq2_xxs, {}, 0x97f9ccd26bf5779d},
    {"mxfp4, scales beyond fp16", mxfp4, mxfp4, {.final_norm = -60, .head = 60}, 0xaec1e277b0989331},
    {"mxfp4, denormal scales", mxfp4, mxfp4, {.final_norm = 100, .head = -120}, 0xb9c2dc4688b48be5},
    {"f32, long", f32, f32, {}, 0x73a8dc9612db84a2, 504},
    {"bf16, long", bf16, bf16, {}, 0xd285f68860723e13, 504},
};
constexpr Case kHybridCases[] = {
    {"hybrid f32", f32, f32, {}, 0xf25a3d7c21d02b6f},
    {"hybrid bf16", bf16, bf16, {}, 0x4a95d76c0ce5fc51},
    {"hybrid q4_0", bf16, q4_0, {}, 0xd1a70b0288b003f0},
    {"hybrid f32, long", f32, f32, {}, 0x823f9af208998cb2, 504},
};
constexpr Case kConvolutionCases[] = {
    {"convolutions f32", f32, f32, {}, 0x29973d0ab9056d4e},
    {"convolutions q4_0", bf16, q4_0, {}, 0x35c2de50328d1191},
};
constexpr uint64_t kKnownSampler = 0x68ede74b86275bfe, kKnownExtremes = 0x1c599d3b349c3927;
constexpr uint64_t kKnownIqExtremes = 0x67f6752a0ba7fa94;

// Every quant and every multiplier occurs. The factors keep the weights below 2^exponent.
void fill_with_quants(Matrix& matrix, int exponent, Random& random) {
  const QuantLayout layout = layout_of(matrix.format);
  const int num_bits = layout.low_bits + layout.high_bits;
  std::vector<uint8_t> quants(matrix.num_outputs * matrix.num_inputs);
  const size_t num_groups = quants.size() / kBlock / layout.blocks_per_group;
  std::vector<uint16_t> factors(num_groups * layout.num_terms);
  std::vector<int8_t> multipliers(num_groups * num_multipliers(layout));
  for (uint8_t& quant : quants) quant = uint8_t(random.below(1 << num_bits));
  const int factor_exponent = exponent - (layout.zero == 128 ? 8 : num_bits) - 7 * !multipliers.empty();
  for (uint16_t& factor : factors)
    factor = uint16_t(random.bits(layout.has_bf16_factors ? bf16 : f16, factor_exponent));
  for (int8_t& multiplier : multipliers) multiplier = int8_t(random.below(256) - 128);
  matrix.fill(0, {quants, factors, multipliers, matrix.num_outputs});
}

Matrix random_matrix(const Kernels& kernels, const Case& test, int num_outputs, int num_inputs, int exponent,
                     bool biased, Random& random) {
  Arena arena;
  Matrix result(arena, test.format, num_outputs, num_inputs, random.floats(biased ? num_outputs : 0, -2),
                test.is_compressed);
  if (is_quantized(test.stored)) {
    fill_with_quants(result, exponent, random);
    return result;
  }
  std::vector<std::byte> bytes;
  for (int i = 0; i < num_outputs * num_inputs; ++i) {
    const uint32_t bits = random.bits(test.stored, exponent);
    for (int shift = 0; shift < (test.stored == f32 ? 32 : 16); shift += 8) bytes.push_back(std::byte(bits >> shift));
  }
  result.fill(kernels, 0, {test.stored, bytes.data(), num_outputs, num_inputs});
  return result;
}

Model build_model(const Kernels& kernels, const Case& test, const Shape& shape, Random& random) {
  const auto matrix = [&](int num_outputs, int num_inputs, int exponent, bool biased) {
    return random_matrix(kernels, test, num_outputs, num_inputs, exponent, biased, random);
  };
  const Sizes& sizes = test.sizes;
  const auto linear = [&](int outputs, int inputs) { return matrix(outputs, inputs, sizes.weights, shape.biases); };
  const auto norm = [&](int size, int exponent) { return RmsNorm{random.floats(size, exponent), 0x1p-16f}; };
  const int hidden = shape.hidden_size, intermediate = shape.intermediate_size, head_dim = shape.head_dim;
  const int queries = shape.num_heads * head_dim, keys = shape.num_kv_heads * head_dim;

  // The known digests depend on the order in which the random numbers are drawn.
  std::vector<Layer> layers;
  for (const int window : {1 << 20, 70, 5}) {
    const RmsNorm attention_norm = norm(hidden, sizes.norms);
    const Matrix query = linear(queries, hidden), key = linear(keys, hidden), value = linear(keys, hidden);
    const RmsNorm query_norm = norm(shape.head_norms * head_dim, 1), key_norm = norm(shape.head_norms * head_dim, 1);
    const float scale = 1 / std::sqrt(float(head_dim));
    layers.push_back(
        {attention_norm,
         Attention{query, key, value, linear(hidden, queries), query_norm, key_norm, {}, head_dim, window, scale},
         {norm(hidden, sizes.norms),
          Mlp{linear(intermediate, hidden), linear(intermediate, hidden), linear(hidden, intermediate)}}});
  }
  Model model{matrix(shape.vocab_size, hidden, sizes.embedding, false), layers, norm(hidden, sizes.final_norm),
              matrix(shape.vocab_size, hidden, sizes.head, false)};
  const Rope rope{random.floats(head_dim / 2, 0), 1.125f};
  for (Layer& layer : model.layers) std::get<Attention>(layer.mixer).rope = rope;
  return model;
}

constexpr int kHidden = 70, kVocab = 77, kHead = 24, kPerLayer = 20, kNumLayers = 3;

// This model has most other blocks and options. Braces fix the order in which the random numbers are drawn.
Model build_hybrid(const Kernels& kernels, const Case& test, Random& random) {
  const auto linear = [&](int outputs, int inputs = kHidden) {
    return random_matrix(kernels, test, outputs, inputs, -2, true, random);
  };
  const auto norm = [&](int size = kHidden) { return RmsNorm{random.floats(size, 1), 0x1p-16f}; };
  const ActivationFunction gelu{1.6f, 0.07f}, clamped{1.7f, 0, 0.75f, 1};
  const auto mlp = [&](int size, ActivationFunction activation) {
    return Mlp{linear(size), linear(size), linear(kHidden, size), activation};
  };
  const auto moe = [&](bool renormalizes) {
    return Moe{linear(5), {mlp(40, clamped), mlp(40, {}), mlp(40, gelu), mlp(40, {}), mlp(40, {})}, 2, renormalizes};
  };
  const GatedDelta delta{linear(2 * 2 * 20 + 4 * 36),
                         linear(4),
                         linear(4),
                         linear(4 * 36),
                         linear(kHidden, 4 * 36),
                         {random.floats(224, 0), random.floats(224, 0), random.floats(224, 0)},
                         {-0.0625f, -0.25f, -1, -8},
                         random.floats(4, 2),
                         norm(36),
                         2,
                         true};
  Attention own{linear(2 * 4 * kHead),
                linear(2 * kHead),
                {},
                linear(kHidden, 4 * kHead),
                norm(kHead),
                norm(kHead),
                {random.floats(3, 0), 1},
                kHead,
                70,
                0.25f,
                true,
                norm(kHead),
                -1,
                true,
                random.floats(4, 2),
                0.125f,
                40};
  Attention sharing = own;
  sharing.key.reset();
  sharing.kv_source = 1;
  Moe with_shared = moe(false), with_scales = moe(true);
  with_shared.shared_expert = mlp(75, {});
  with_shared.shared_gate = linear(1);
  with_scales.router_norm = norm();
  with_scales.expert_scales = random.floats(5, 1);
  const PerLayerInput per_layer{linear(kPerLayer), linear(kHidden, kPerLayer), gelu, norm()};
  const MlpBesideMoe beside{mlp(50, gelu), norm(), norm(), with_scales, norm()};
  const Matrix embedding = linear(kVocab);
  std::vector<Layer> layers{{norm(), delta, {norm(), with_shared, {}, 0.75f}, {}, 0.75f}};
  const auto add_gemma_layer = [&](Layer layer, float output_scale) {
    layer.mixer_output_norm = norm();
    layer.feed_forward.output_norm = norm();
    layer.per_layer_input = per_layer;
    layer.output_scale = output_scale;
    layers.push_back(layer);
  };
  add_gemma_layer({norm(), own, {norm(), beside}}, 0.875f);
  add_gemma_layer({norm(), sharing, {norm(), mlp(90, gelu)}}, 1);
  return {embedding,
          layers,
          norm(),
          linear(kVocab),
          3,
          1.5f,
          4,
          PerLayerEmbedding{linear(kVocab, kNumLayers * kPerLayer), linear(kNumLayers * kPerLayer), norm(kPerLayer)}};
}

// This model has recurrent layers without a state, and experts with sigmoid scores.
Model build_convolutions(const Kernels& kernels, const Case& test, Random& random) {
  const auto linear = [&](int outputs, int inputs = kHidden) {
    return random_matrix(kernels, test, outputs, inputs, -2, true, random);
  };
  const auto norm = [&] { return RmsNorm{random.floats(kHidden, 1), 0x1p-16f}; };
  const auto mlp = [&] { return Mlp{linear(40), linear(40), linear(kHidden, 40)}; };
  std::vector<Layer> layers;
  for (const int num_taps : {3, 8}) {
    ShortConvolution mixer{linear(3 * kHidden), linear(kHidden), Convolution(num_taps)};
    for (auto& tap : mixer.convolution) tap = random.floats(kHidden, 0);
    Moe moe{linear(5), {mlp(), mlp(), mlp(), mlp(), mlp()}, 2, num_taps == 3};
    moe.has_sigmoid_scores = true;
    moe.selection_biases = random.floats(5, -1);
    layers.push_back({norm(), mixer, {norm(), moe}});
  }
  return {linear(kVocab), layers, norm(), linear(kVocab)};
}

// Runs prompt chunks, and then rounds in which a tree grows over two calls beside a fork, and one path is kept.
void run_model(Decoder& decoder, int vocab_size, int chunk_size, Random& random, Digest& digest) {
  const auto input = [&](KvCache& cache, int count, int root, int logits_every) {
    ForwardInput result{&cache, {}, {}, {}};
    for (int i = 0, slot = cache.size(); i < count; ++i, ++slot) {
      result.tokens.push_back(random.below(vocab_size));
      result.parents.push_back(root < 0 ? slot - 1 : root + random.below(slot - root));
      if ((i + 1) % logits_every == 0) result.logits_indices.push_back(i);
    }
    return result;
  };
  const auto forward = [&](const std::vector<ForwardInput>& inputs) {
    size_t num_rows = 0;
    for (const ForwardInput& each : inputs) num_rows += each.logits_indices.size();
    const size_t stride = decoder.logits_stride();
    std::vector<float> logits(num_rows * stride);
    decoder.forward(inputs, logits);
    for (size_t at = 0; at < logits.size(); at += stride) digest.add({&logits[at], size_t(vocab_size)});
  };

  KvCache cache = decoder.new_cache();
  forward({input(cache, 1, -1, 1)});
  forward({input(cache, 2, -1, 3)});
  forward({input(cache, chunk_size, -1, 9)});
  KvCache fork = cache;
  fork.trim(60);
  for (const int count : {12, 5, 7}) {
    const int root = cache.size() - 1;
    forward({input(cache, count, root, 1), input(fork, 3, -1, 1)});
    forward({input(cache, 4, root, 1)});
    cache.keep(cache.size() - 1);
  }
}

// Sums in 16 bits come closest to overflowing where every quant and every input is at an end of its range.
// Each number of rows takes tiles of other sizes. IQ2 and IQ3 have a digest of their own.
uint64_t digest_extremes(const Kernels& kernels, bool of_iq2_and_iq3) {
  constexpr int kInputs = 8 * kBlock, kMostRows = 26;
  const FlushDenormals flush;
  Digest digest;
  for (const FormatInfo& info : kFormats) {
    if ((info.layout.multipliers != kInBytes) != of_iq2_and_iq3) continue;
    Arena arena;
    Random random;
    Matrix matrix(arena, info.format, kBlock, kInputs);
    if (const QuantLayout layout = info.layout; is_quantized(info.format)) {
      int smallest = 0, largest = (1 << (layout.low_bits + layout.high_bits)) - 1;
      if (of_iq2_and_iq3) {
        const auto [low, high] = std::minmax_element(std::begin(layout.table.values), std::end(layout.table.values));
        smallest = int(low - layout.table.values), largest = int(high - layout.table.values);
      }
      const size_t num_groups = kInputs / layout.blocks_per_group;
      std::vector<uint8_t> quants(kBlock * kInputs);
      for (size_t i = 0; i < quants.size(); ++i) quants[i] = uint8_t(i / kInputs % 2 ? largest : smallest);
      const std::vector<uint16_t> factors(num_groups * layout.num_terms, 0x3c01);
      const std::vector<int8_t> multipliers(num_groups * num_multipliers(layout), 3);
      matrix.fill(0, {quants, factors, multipliers, kBlock});
    } else {
      matrix = random_matrix(kernels, {"", info.format, info.format, {}, 0}, kBlock, kInputs, 0, false, random);
    }
    for (int num_rows = 1; num_rows <= kMostRows; ++num_rows) {
      std::vector<float> memory(num_rows * kInputs), sums(num_rows * kBlock);
      const Activations inputs{info.format, memory.data(), num_rows};
      for (int row = 0; row < num_rows; ++row) {
        const std::vector<float> values(kInputs, row % 2 ? 1.f + row : -1.f - row);
        kernels.quantize_activations(values.data(), 0, kInputs / kBlock, inputs, row);
      }
      matrix.multiply(kernels, 0, inputs, sums.data());
      digest.add(sums);
    }
  }
  return digest.value;
}

uint64_t digest_models(const Kernels& kernels, const Case& test, const std::shared_ptr<ThreadPool>& pool) {
  Random random;
  Digest digest;
  for (const Shape& shape : is_quantized(test.stored) ? std::span(&kWholeGroups, 1) : std::span<const Shape>(kShapes)) {
    Decoder decoder(build_model(kernels, test, shape, random), kernels, pool);
    run_model(decoder, shape.vocab_size, test.chunk_size, random, digest);
  }
  return digest.value;
}

uint64_t digest_hybrid(const Kernels& kernels, const Case& test, const std::shared_ptr<ThreadPool>& pool,
                       decltype(&build_hybrid) build = build_hybrid) {
  Random random;
  Digest digest;
  Decoder decoder(build(kernels, test, random), kernels, pool);
  run_model(decoder, kVocab, test.chunk_size, random, digest);
  return digest.value;
}

uint64_t digest_sampler(const Kernels& kernels) {
  const Sampler sampler(kernels);
  Random random;
  Digest digest;
  for (const int size : {1, 7, 33, 1025, 20011}) {
    for (const int exponent : {3, 8, -124}) {
      std::vector<float> logits = random.floats(size, exponent), noise(size), chances(size);
      for (int token = 5; token < size; token += 5) logits[token] = token % 2 ? -INFINITY : logits[token / 2];
      digest.add(std::bit_cast<uint64_t>(sampler.log_sum_exp(logits)));
      sampler.gumbel(random.state, random.state >> 40, noise);
      digest.add(noise);
      for (const auto& [top_k, top_p, min_p] : {std::tuple{0, 0.9, 0.f}, {40, 1.0, 0.f}, {20, 0.7, 0.25f}}) {
        sampler.truncate(logits, 1.25f, top_k, top_p, min_p);
        sampler.softmax(logits, 1.25f, chances);
        digest.add(chances);
        for (const Sampler::Row race_noise : {Sampler::Row(noise), Sampler::Row()}) {
          const Candidates candidates = sampler.race(logits, race_noise, 1.25f, 4, 0.875f);
          for (const int token : candidates.tokens) digest.add(token);
          digest.add(candidates.chances);
        }
      }
    }
  }
  return digest.value;
}

}  // namespace

int main() {
  const auto pool = std::make_shared<ThreadPool>(2);
  int num_wrong = 0;
  for (const Kernels* kernels : supported_kernels()) {
    const int wrong_before = num_wrong;
    const auto compare = [&](const char* name, uint64_t found, uint64_t known) {
      if (found == known) return;
      std::printf("%s: %s: 0x%016" PRIx64 " is not the known 0x%016" PRIx64 "\n", kernels->name, name, found, known);
      ++num_wrong;
    };
    for (const Case& test : kCases) compare(test.name, digest_models(*kernels, test, pool), test.known);
    for (const Case& test : kHybridCases) compare(test.name, digest_hybrid(*kernels, test, pool), test.known);
    for (const Case& test : kConvolutionCases) {
      compare(test.name, digest_hybrid(*kernels, test, pool, build_convolutions), test.known);
    }
    for (Case test : kCases) {
      test.is_compressed = test.format == bf16;
      if (test.is_compressed) compare("compressed bf16", digest_models(*kernels, test, pool), test.known);
    }
    compare("extremes", digest_extremes(*kernels, false), kKnownExtremes);
    compare("extremes of IQ2 and IQ3", digest_extremes(*kernels, true), kKnownIqExtremes);
    compare("sampler", digest_sampler(*kernels), kKnownSampler);
    std::printf("%s: %s\n", kernels->name, num_wrong == wrong_before ? "all digests match" : "FAILED");
  }
  return num_wrong > 0;
}
