// Integer weights and their activations. Part of common_loops.h.
#pragma once

#include <utility>

#include "instruction_set.h"
#include "scalars.h"
#include "vectors.h"

namespace mobe::cpu {
namespace {

// Reads a tile of any width as the bytes of an 8-bit one, so that one inner loop serves them all.
template <class Isa, int Bits>
class Unpacker {
 public:
  using Bytes = typename Isa::Bytes;
  using Pairs = typename Isa::Pairs;

  explicit Unpacker(const Panel& panel) {
    for (int i = 0; Bits < 8 && i < kTables; ++i) tables_[i] = Isa::repeat(panel.levels + 16 * i);
  }

  [[gnu::always_inline]] Bytes operator()(const std::byte* tile, int position) const {
    if constexpr (Bits == 8) return load<Bytes>(tile + position);
    constexpr int kLow = Bits < 4 ? 2 : 4, kHigh = Bits == 6 ? 2 : 1;
    const Pairs shifted = Pairs(plane<kLow>(tile, position)) >> place<kLow>(position);
    const Bytes low = Bytes(shifted) & ((1 << kLow) - 1);
    const auto from = [&](int table) { return Isa::pick(tables_[table], low); };
    const auto by_high_bit = [&](int bit, Bytes set, Bytes clear) {
      const Bytes flags = plane<kHigh>(tile + kLow * kPlaneBytes, position);
      return Isa::choose(flags, place<kHigh>(position) + bit, set, clear);
    };
    if constexpr (Bits == 3) {
      return Isa::pick(tables_[0], by_high_bit(0, low + 4, low));
    } else if constexpr (Bits == 5) {
      return by_high_bit(0, from(1), from(0));
    } else if constexpr (Bits == 6) {
      return by_high_bit(1, by_high_bit(0, from(3), from(2)), by_high_bit(0, from(1), from(0)));
    } else {
      return from(0);
    }
  }

 private:
  static constexpr int kTables = Bits == 6 ? 4 : Bits == 5 ? 2 : 1;

  // A field of so many bits fills that many planes, once for each of its places in a byte.
  template <int Width>
  static Bytes plane(const std::byte* planes, unsigned position) {
    return load<Bytes>(planes + position % (Width * kPlaneBytes));
  }

  template <int Width>
  static int place(unsigned position) {
    return position / (Width * kPlaneBytes) * Width;
  }

  Bytes tables_[kTables];
};

template <size_t Distance, class Vector, size_t... Lane>
Vector butterflies(Vector values, std::index_sequence<Lane...> lanes) {
  if constexpr (Distance == sizeof...(Lane)) {
    return values;
  } else {
    const Vector signs{(Lane & Distance ? -1.0f : 1.0f)...};
    return butterflies<2 * Distance>(swapped<Distance>(values) + signs * values, lanes);
  }
}

// Hadamard's transform of 32 values, without its factor of 1 / sqrt(32).
template <class Vector>
void rotate(const float* values, float* rotated) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float), kVectors = kTile / kLanes;
  Vector parts[kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) {
    parts[i] =
        butterflies<1>(load<Vector>(values + i * kLanes), std::make_index_sequence<kLanes>());
  }
#pragma GCC unroll 3
  for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      if (i & distance) continue;
      const Vector other = parts[i + distance];
      parts[i + distance] = parts[i] - other;
      parts[i] += other;
    }
  }
  std::memcpy(rotated, parts, sizeof parts);
}

// Where products saturate in pairs, a pair's sum counts too: 255 times 128 still fits in 16 bits.
// Magnitudes are compared as integers, so that a NaN wins and reaches the scale.
template <class Isa>
float largest_magnitude(const float* values) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  constexpr int kLanes = sizeof(Floats) / sizeof(float);
  Ints peaks = {};
  const auto include = [&](auto vector) {
    const Ints magnitudes = Ints(vector) & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  };
  for (int i = 0; i < kTile; i += kLanes) {
    const auto vector = load<Floats>(values + i);
    include(vector);
    if constexpr (Isa::kPairsSaturate) include(vector + swapped<1>(vector));
  }
  return bits<float>(folded(peaks, [](Ints a, Ints b) { return a > b ? a : b; }));
}

// Integer weights are stored rotated, which spreads their outliers and the activations' too.
template <class Isa>
void quantise_blocks(const float* source, int64_t count, std::byte* blocks, size_t stride) {
  for (; count > 0; --count, source += kTile, blocks += stride) {
    alignas(64) float values[kTile];
    rotate<typename Isa::Floats>(source, values);
    const float largest = largest_magnitude<Isa>(values);
    const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
    auto& block = *reinterpret_cast<QuantisedBlock*>(blocks);
    int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < kTile; ++i) {
      const auto level = int8_t(bits<int32_t>(values[i] * inverse + kRounder));
      block.values[i] = level;
      sum += level;
    }
    constexpr float kRootOfTile = 5.656854249f;
    block.scale = largest * (1.0f / (127.0f * kRootOfTile));
    block.offset = -128 * sum;
  }
}

const QuantisedBlock& block_of(const std::byte* row, int64_t block) {
  return reinterpret_cast<const QuantisedBlock*>(row)[block];
}

}  // namespace
}  // namespace mobe::cpu
