// Causal attention over a cache. The queries that share a key head are worked together.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "kernels.h"

namespace mobe::cpu {
namespace {

// To the nearest fp16, or the largest.
uint16_t narrowed(float value) {
  const float magnitude = std::min(std::abs(value), 65504.0f);
  const auto word = std::bit_cast<uint32_t>(magnitude);
  const uint32_t normal = (word - ((127 - 15) << 23) + 0xfff + (word >> 13 & 1)) >> 13;
  const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff;
  const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
  return uint16_t((std::bit_cast<uint32_t>(value) >> 16 & 0x8000) |
                  (value == value ? finite : 0x7e00));
}

// One head of one row. Where the present is the past's own buffer, only the new tokens move.
template <class Cached, class Convert>
void append(const AttentionOperands& operands, const CacheOperands& cache, int64_t position,
            Cached* present, Convert convert) {
  const int64_t row = position / operands.cached_heads, head = position % operands.cached_heads;
  const int64_t size = operands.head_size, past = operands.past_length(row);
  Cached* stored = present + position * operands.capacity * size;
  if (present != cache.past) {
    const auto* before = static_cast<const Cached*>(cache.past);
    std::copy_n(before + position * operands.past_capacity * size, past * size, stored);
    std::fill(stored + past * size, stored + operands.capacity * size, Cached{});
  }
  for (int64_t token = 0; token < operands.length; ++token) {
    const int64_t source = (row * operands.length + token) * operands.cached_heads + head;
    const float* added = cache.added + source * size;
    std::transform(added, added + size, stored + (past + token) * size, convert);
  }
}

void append(const AttentionOperands& operands, const CacheOperands& cache, int64_t position,
            void* present) {
  if (!cache.added) return;
  if (operands.cache_type == ElementType::kHalf) {
    append(operands, cache, position, static_cast<uint16_t*>(present),
           [](float value) { return narrowed(value); });
  } else {
    append(operands, cache, position, static_cast<float*>(present), std::identity());
  }
}

}  // namespace

void attention(const AttentionOperands& operands, float scale, float* output, void* keys,
               void* values, const Settings& settings, const Threads& threads) {
  const int64_t size = operands.head_size, cached_heads = operands.cached_heads;
  const int64_t value_size = operands.value_size;
  const int64_t group = operands.heads / cached_heads, queries = operands.length * group;
  const int64_t tiles = tiles_for(queries), caches = operands.rows * cached_heads;
  const auto extend = [&](int64_t cache) {
    append(operands, operands.keys, cache, keys);
    append(operands, operands.values, cache, values);
  };
  const bool is_half = operands.cache_type == ElementType::kHalf;
  const InstructionSet& set = *settings.instructions;
  const Attending& attend = is_half ? set.fp16_cache : set.fp32_cache;
  if (tiles > 1) threads.for_each(caches, extend);
  threads.for_each(caches * tiles, [&](int64_t task) {
    const int64_t cache = task / tiles, row = cache / cached_heads, first = task % tiles * kTile;
    if (tiles == 1) extend(cache);
    const int64_t start = cache * operands.capacity * size * (is_half ? 2 : 4);
    const Head head{static_cast<std::byte*>(keys) + start,
                    static_cast<std::byte*>(values) + start,
                    operands.bias + row * operands.total_length,
                    size,
                    value_size,
                    int32_t(operands.window)};
    const int64_t count = std::min<int64_t>(kTile, queries - first);
    int64_t places[kTile];  // among all the heads of all the tokens
    float sinks[kTile];
    int32_t positions[kTile];
    for (int64_t lane = 0; lane < kTile; ++lane) {
      const int64_t query = first + std::min(lane, count - 1), token = query / group;
      const int64_t own_head = cache % cached_heads * group + query % group;
      places[lane] = (row * operands.length + token) * operands.heads + own_head;
      sinks[lane] = operands.sinks ? operands.sinks[own_head] : kNoSink;
      positions[lane] = int32_t(operands.past_length(row) + token);
    }
    alignas(64) float scaled[kLargestHead * kTile], attended[kLargestHead * kTile];
    const bool few = count <= kFewQueries;
    const int64_t lane_stride = few ? size : 1, stride = few ? 1 : kTile;
    for (int64_t lane = 0; lane < (few ? count : kTile); ++lane) {
      const float* query = operands.query + places[lane] * size;
      for (int64_t i = 0; i < size; ++i) scaled[lane * lane_stride + i * stride] = scale * query[i];
    }
    if (few) {
      attend.few(head, scaled, positions, sinks, int(count), attended);
    } else {
      attend.tile(head, scaled, positions, sinks, attended);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      float* own = output + places[lane] * value_size;
      for (int64_t i = 0; i < value_size; ++i) own[i] = attended[lane * lane_stride + i * stride];
    }
  });
}

}  // namespace mobe::cpu
