// Queues the kernels of attention.py.
#include <algorithm>
#include <stdexcept>

#include "driver.h"

namespace mobe::cuda {
namespace {

constexpr int64_t kEnoughPrograms = 256;  // with fewer, the keys are split among more
constexpr int64_t kFewestKeys = 128;      // in a split
constexpr int64_t kSpare = 16;            // as in attention.py

void append(const AttentionOperands& operands, const CacheOperands& cache, void* present,
            const Queue& queue) {
  if (!cache.added) return;
  const bool in_place = present == cache.past;
  launch(image("append"),
         {in_place ? operands.length : operands.capacity, operands.rows * operands.cached_heads},
         queue,
         {cache.added, cache.past, present, in_place, operands.last, operands.length,
          operands.total_length, operands.past_capacity, operands.capacity, operands.cached_heads,
          operands.head_size});
}

}  // namespace

void attention(const AttentionOperands& operands, float scale, float* output, void* keys,
               void* values, Queue& queue) {
  if (operands.cache_type != ElementType::kHalf) {
    throw std::invalid_argument("on CUDA the cache is fp16: export with --target cuda");
  }
  if (!is_aligned(operands.query) || !is_aligned(keys) || !is_aligned(values)) {
    throw std::invalid_argument("the query or the cache is misaligned");
  }
  append(operands, operands.keys, keys, queue);
  append(operands, operands.values, values, queue);

  const int64_t queries = operands.length * operands.heads / operands.cached_heads;
  const int64_t value_size = operands.value_size, caches = operands.rows * operands.cached_heads;
  const Image& kernel = image(operands.head_size > 128 ? "attend_deep"
                              : queries > 16           ? "attend_many"
                                                       : "attend_few");
  const int64_t tiles = parts_of(queries, kernel.rows),
                parts = parts_of(value_size, kernel.columns);
  const int64_t splits = std::min(parts_of(kEnoughPrograms, tiles * caches * parts),
                                  parts_of(operands.window, kFewestKeys));
  const int64_t places = operands.rows * operands.length * operands.heads;
  const int64_t stride = (parts_of(value_size, kSpare) + 1) * kSpare;
  void* partial = queue.scratch(places * splits * stride * sizeof(float));
  launch(
      kernel, {tiles, caches, splits * parts}, queue,
      {operands.query, keys, values, operands.bias, partial, stride, operands.last, operands.length,
       operands.total_length, operands.past_capacity, operands.capacity, operands.heads,
       operands.cached_heads, operands.head_size / 8, operands.window, splits, scale});
  const Image& merge = image("merge");
  launch(merge, {places, parts_of(value_size, merge.columns)}, queue,
         {partial, stride, operands.sinks, operands.sinks != nullptr, output, operands.heads,
          value_size, splits});
}

}  // namespace mobe::cuda
