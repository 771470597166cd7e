// Integer weights and their activations. Part of common_loops.h.
#pragma once

#include <utility>

#include "instruction_set.h"
#include "scalars.h"

namespace mobe::cpu {
namespace {

// Reads a tile of any width as the bytes of an 8-bit one, so that one inner loop serves them all.
// `Table` is an instruction set's lookup of 16 bytes.
template <int Bits, class Table>
class Unpacker {
 public:
  using Bytes = typename Table::Bytes;
  using Pairs = typename Table::Pairs;
  static constexpr int kTileBytes = Bits * kPlaneBytes;

  explicit Unpacker(const Panel& panel) {
    for (int i = 0; Bits < 8 && i < kTables; ++i) tables_[i] = Table::repeat(panel.levels + 16 * i);
  }

  Bytes operator()(const std::byte* tile, int position) const {
    if constexpr (Bits == 8) return load<Bytes>(tile + position);
    constexpr int kLow = Bits < 4 ? 2 : 4;
    const Bytes low = field<kLow>(tile, position);
    const std::byte* high = tile + kLow * kPlaneBytes;
    if constexpr (Bits == 3) {
      return Table::pick(tables_[0], has<1>(high, position, 0) ? low + 4 : low);
    } else if constexpr (Bits == 5) {
      return pick_of_two(has<1>(high, position, 0), 0, low);
    } else if constexpr (Bits == 6) {
      const auto odd = has<2>(high, position, 0);
      return has<2>(high, position, 1) ? pick_of_two(odd, 2, low) : pick_of_two(odd, 0, low);
    } else {
      return Table::pick(tables_[0], low);
    }
  }

 private:
  static constexpr int kTables = Bits == 6 ? 4 : Bits == 5 ? 2 : 1;

  // A field of so many bits fills that many planes, once for each of its places in a byte.
  template <int Width>
  static Bytes field(const std::byte* planes, int position) {
    constexpr unsigned kSpan = Width * kPlaneBytes;
    const Pairs shifted = load<Pairs>(planes + position % kSpan) >> int(position / kSpan * Width);
    return Bytes(shifted) & ((1 << Width) - 1);
  }

  template <int Width>
  static auto has(const std::byte* planes, int position, int bit) {
    constexpr unsigned kSpan = Width * kPlaneBytes;
    const auto mask = uint8_t(1 << (position / kSpan * Width + bit));
    return (load<Bytes>(planes + position % kSpan) & mask) != 0;
  }

  template <class Mask>
  Bytes pick_of_two(Mask second, int first, Bytes codes) const {
    return second ? Table::pick(tables_[first + 1], codes) : Table::pick(tables_[first], codes);
  }

  Bytes tables_[kTables];
};

template <size_t Distance, class Vector, size_t... Lane>
Vector butterflies(Vector values, std::index_sequence<Lane...> lanes) {
  if constexpr (Distance == sizeof...(Lane)) {
    return values;
  } else {
    const Vector signs{(Lane & Distance ? -1.0f : 1.0f)...};
    return butterflies<2 * Distance>(Vector{values[Lane ^ Distance]...} + signs * values, lanes);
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

// Integer weights are stored rotated, which spreads their outliers and the activations' too.
template <class Vector>
void quantise_blocks(const float* source, int64_t count, std::byte* blocks, size_t stride) {
  for (; count > 0; --count, source += kTile, blocks += stride) {
    alignas(Vector) float values[kTile];
    rotate<Vector>(source, values);
    // Compared as integers, so that a NaN wins and reaches the scale.
    int32_t peak = 0;
#pragma omp simd reduction(max : peak)
    for (int i = 0; i < kTile; ++i) {
      const int32_t magnitude = bits<int32_t>(values[i]) & 0x7fffffff;
      peak = magnitude > peak ? magnitude : peak;
    }
    const float largest = bits<float>(peak);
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
