// The inner loops, once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../operands.h"

namespace mobe::cpu {

// 32 rotated activations. A scale for each so few keeps an outlier from flattening the rest of its
// row.
struct QuantisedBlock {
  int8_t values[kTile];
  float scale;
  int32_t offset;  // -128 times the sum of the values: takes out the weights' zero point
};

// 32 rows of weights, and which of their tiles meets which block of the input.
struct Panel {
  const std::byte* tiles;
  const uint16_t* scales;
  const uint8_t* levels;
  int bits;
  int group_shift;
  int64_t steps;
  const int32_t* tile_order = nullptr;  // null: 0, 1, 2 and so on
  const int32_t* input_order = nullptr;
  const std::byte* next = nullptr;  // tiles to fetch meanwhile
};

struct Arithmetic {
  size_t block_bytes;
  // Stores `count` runs of 32 values as blocks, `stride` bytes apart.
  void (*encode)(const float* values, int64_t count, std::byte* blocks, size_t stride);
  // products[i] = panel · rows[i], 32 values each.
  void (*multiply)(const Panel& panel, const std::byte* const* rows, int count, float* products);
};

constexpr float kNoSink = -2e38f;  // below any bias

// One row's cache for one key head.
struct Head {
  const void *keys, *values;  // [positions, size]
  const float* bias;          // [positions]
  int64_t size, value_size;   // a value is the start of its row
  int32_t window;             // how many keys a query sees, its own included
};

constexpr int kFewQueries = 5;  // so few would leave most of a tile's lanes idle

// For one type of cache. Queries are scaled, and their positions rise.
struct Attending {
  // For 32 queries, [size, 32]. The output has their layout.
  void (*tile)(const Head& head, const float* queries, const int32_t* positions, const float* sinks,
               float* output);
  // For a few, [count, size]. So is the output.
  void (*few)(const Head& head, const float* queries, const int32_t* positions, const float* sinks,
              int count, float* output);
};

struct InstructionSet {
  Arithmetic fp32, fp16, bf16, integers;
  // Adds the same 32 values to each of `count` runs.
  void (*add_bias)(float* values, const float* bias, int count);
  // gate = silu(gate) · up, or the clamped activation, over `count` runs of 32.
  void (*activate)(float* gate, const float* up, int count, const Clamping* clamping);
  // sums[rows[i]] += weights[i] · products[i], 32 values each.
  void (*accumulate)(const float* products, const int32_t* rows, const float* weights, int count,
                     float* sums);
  // mixed = activation(the sum of weights[i] · tiles[i]), for fp32 tiles.
  void (*mix)(const float* tiles, const float* weights, int64_t count, Activation activation,
              float* mixed);
  Attending fp32_cache, fp16_cache;
};

extern const InstructionSet kPortable, kAvx2, kAvx512, kNeon;

}  // namespace mobe::cpu
