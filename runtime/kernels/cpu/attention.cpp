// Causal attention over a cache. The queries that share a key head are worked together.
#include <algorithm>

#include "kernels.h"

namespace mobe::cpu {
namespace {

constexpr int64_t kFewestForTiles = 6;  // queries; fewer leave most of a tile's lanes idle

// One head of one row. Where the present is the past's own buffer, only the new tokens move.
void append(const AttentionOperands& operands, const CacheOperands& cache, int64_t row,
            int64_t head, float* present) {
  const int64_t size = operands.head_size, past = operands.past_length(row);
  const int64_t position = row * operands.cached_heads + head;
  float* stored = present + position * operands.capacity * size;
  if (present != cache.past) {
    std::copy_n(cache.past + position * operands.past_capacity * size, past * size, stored);
    std::fill(stored + past * size, stored + operands.capacity * size, 0.0f);
  }
  for (int64_t token = 0; token < operands.length; ++token) {
    const int64_t source = (row * operands.length + token) * operands.cached_heads + head;
    std::copy_n(cache.added + source * size, size, stored + (past + token) * size);
  }
}

}  // namespace

void attention(const AttentionOperands& operands, float scale, float* output, float* keys,
               float* values, const Settings& settings, const Threads& threads) {
  const int64_t size = operands.head_size, cached_heads = operands.cached_heads;
  const int64_t value_size = operands.value_size;
  const int64_t group = operands.heads / cached_heads, queries = operands.length * group;
  const int64_t tiles = tiles_for(queries), caches = operands.rows * cached_heads;
  const auto extend = [&](int64_t cache) {
    append(operands, operands.keys, cache / cached_heads, cache % cached_heads, keys);
    if (operands.values.added)
      append(operands, operands.values, cache / cached_heads, cache % cached_heads, values);
  };
  if (tiles > 1) threads.for_each(caches, extend);
  threads.for_each(caches * tiles, [&](int64_t task) {
    const int64_t cache = task / tiles, row = cache / cached_heads, first = task % tiles * kTile;
    if (tiles == 1) extend(cache);
    const int64_t start = cache * operands.capacity * size;
    const Head head{keys + start, values + start, operands.bias + row * operands.total_length,
                    size,         value_size,     int32_t(operands.window)};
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
    if (count < kFewestForTiles) {
      for (int64_t lane = 0; lane < count; ++lane) {
        for (int64_t i = 0; i < size; ++i)
          scaled[i] = scale * operands.query[places[lane] * size + i];
        settings.instructions->attend_one(head, scaled, positions[lane], sinks[lane],
                                          output + places[lane] * value_size);
      }
      return;
    }
    for (int64_t lane = 0; lane < kTile; ++lane) {
      const float* query = operands.query + places[lane] * size;
      for (int64_t i = 0; i < size; ++i) scaled[i * kTile + lane] = scale * query[i];
    }
    settings.instructions->attend_tile(head, scaled, positions, sinks, attended);
    for (int64_t lane = 0; lane < count; ++lane) {
      float* own = output + places[lane] * value_size;
      for (int64_t i = 0; i < value_size; ++i) own[i] = attended[i * kTile + lane];
    }
  });
}

}  // namespace mobe::cpu
