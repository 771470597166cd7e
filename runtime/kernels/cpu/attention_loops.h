// Attention's inner loops, with a running softmax over blocks of keys, which starts from the sink's
// score. Part of common_loops.h.
#pragma once

#include "instruction_set.h"
#include "scalars.h"
#include "vectors.h"

namespace mobe::cpu {
namespace {

constexpr int kKeys = 96;  // at a time, so that their scores and values stay in the first cache
constexpr int kWidened = 12 * 1024;  // elements of an fp16 cache at a time
constexpr float kUnseen = -3e38f;

int32_t first_key(const Head& head, int32_t position) {
  return position < head.window ? 0 : position - head.window + 1;
}

// Zero where it would be nearly subnormal, which is slow.
float softmax_term(float excess) { return excess < -60.0f ? 0.0f : exponential(excess); }

// sums[row] += the sum over i of inputs[row * row_stride + i * stride] · lanes[i]; 32 values each.
template <class Vector, int Rows>
void add_products(int64_t rows, const float* inputs, int64_t row_stride, int64_t stride,
                  const float* lanes, int64_t count, float* sums) {
  constexpr int kWidth = sizeof(Vector) / sizeof(float), kVectors = kTile / kWidth;
  for (; rows >= Rows; rows -= Rows, inputs += Rows * row_stride, sums += Rows * kTile) {
    Vector added[Rows][kVectors] = {};
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const float input = inputs[row * row_stride + i * stride];
#pragma GCC unroll 8
        for (int part = 0; part < kVectors; ++part) {
          added[row][part] += input * load<Vector>(lanes + i * kTile + part * kWidth);
        }
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int part = 0; part < kVectors; ++part) {
        float* address = sums + row * kTile + part * kWidth;
        const Vector sum = load<Vector>(address) + added[row][part];
        std::memcpy(address, &sum, sizeof sum);
      }
    }
  }
  if constexpr (Rows > 1) {
    add_products<Vector, Rows / 2>(rows, inputs, row_stride, stride, lanes, count, sums);
  }
}

template <class Isa>
auto read_cache(const float* cached) {
  return load<typename Isa::Short>(cached);
}

template <class Isa>
auto read_cache(const uint16_t* cached) {
  return Isa::widen_short(cached);
}

template <class Isa>
const float* as_floats(const float* cached, int64_t, float*) {
  return cached;
}

template <class Isa>
const float* as_floats(const uint16_t* cached, int64_t count, float* room) {
  for (int64_t i = 0; i < count; i += kLanesOf<typename Isa::Short>) {
    const auto floats = read_cache<Isa>(cached + i);
    std::memcpy(room + i, &floats, sizeof floats);
  }
  return room;
}

template <class Isa, class Cached>
void attend_tile(const Head& head, const float* queries, const int32_t* positions,
                 const float* sinks, float* output) {
  using Vector = typename Isa::Floats;
  constexpr int kRows = Isa::kFloatRows;
  const int block = kWidened / head.size < kKeys ? int(kWidened / head.size) : kKeys;
  alignas(64) float room[kWidened];
  alignas(64) float scores[kKeys * kTile], peak[kTile], total[kTile], kept[kTile];
  std::memcpy(peak, sinks, sizeof peak);
  for (float& value : total) value = 1;
  std::memset(output, 0, head.value_size * kTile * sizeof(float));
  const int32_t end = positions[kTile - 1] + 1, window = head.window;
  for (int32_t first = first_key(head, positions[0]); first < end; first += block) {
    const int count = end - first < block ? end - first : block;
    const auto read = [&](const void* cache) {
      const Cached* start = static_cast<const Cached*>(cache) + first * head.size;
      return as_floats<Isa>(start, count * head.size, room);
    };
    const float* keys = read(head.keys);
    std::memset(scores, 0, count * kTile * sizeof(float));
    add_products<Vector, kRows>(count, keys, head.size, 1, queries, head.size, scores);
    std::memcpy(kept, peak, sizeof peak);
    for (int key = 0; key < count; ++key) {
      const float bias = head.bias[first + key];
#pragma omp simd
      for (int lane = 0; lane < kTile; ++lane) {
        const float biased = scores[key * kTile + lane] + bias;
        const bool seen = uint32_t(positions[lane] - first - key) < uint32_t(window);
        const float score = scores[key * kTile + lane] = seen ? biased : kUnseen;
        peak[lane] = score > peak[lane] ? score : peak[lane];
      }
    }
#pragma omp simd
    for (int lane = 0; lane < kTile; ++lane) {
      total[lane] *= kept[lane] = softmax_term(kept[lane] - peak[lane]);
    }
    for (int key = 0; key < count; ++key) {
#pragma omp simd
      for (int lane = 0; lane < kTile; ++lane) {
        float& score = scores[key * kTile + lane];
        total[lane] += score = softmax_term(score - peak[lane]);
      }
    }
    for (int64_t i = 0; i < head.value_size; ++i) {
#pragma omp simd
      for (int lane = 0; lane < kTile; ++lane) output[i * kTile + lane] *= kept[lane];
    }
    const float* values = head.values == head.keys ? keys : read(head.values);
    add_products<Vector, kRows>(head.value_size, values, 1, head.size, scores, count, output);
  }
  for (int64_t i = 0; i < head.value_size; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kTile; ++lane) output[i * kTile + lane] /= total[lane];
  }
}

template <int Count, class Cached>
void fetch_ahead(const Cached* cached) {
  for (size_t i = 0; i < Count; i += 64 / sizeof(Cached)) __builtin_prefetch(cached + i, 0, 2);
}

// The products of one query with `Keys` keys. It also fetches as many values.
template <class Isa, int Keys, class Cached>
void score(const float* query, const Cached* keys, const Cached* values, int64_t size,
           float* scores) {
  using Short = typename Isa::Short;
  Short sums[Keys] = {};
  for (int64_t i = 0; i < size; i += kLanesOf<Short>) {
    const auto part = load<Short>(query + i);
    fetch_ahead<Keys * kLanesOf<Short>>(values + i * Keys);
#pragma GCC unroll 8
    for (int key = 0; key < Keys; ++key) sums[key] += part * read_cache<Isa>(keys + key * size + i);
  }
#pragma GCC unroll 8
  for (int key = 0; key < Keys; ++key) {
    scores[key] = folded(sums[key], [](Short a, Short b) { return a + b; });
  }
}

// output = kept · output + the values' weighted sum, `Parts` vectors of it at a time. It also
// fetches the keys that come next.
template <class Isa, int Parts, class Cached>
void weigh(const float* weights, int count, const Cached* values, const Cached* next, int64_t size,
           int64_t columns, float kept, float* output) {
  using Short = typename Isa::Short;
  constexpr int kLanes = kLanesOf<Short>, kSpan = Parts * kLanes;
  for (; columns > kSpan - kLanes;
       columns -= kSpan, values += kSpan, next += kSpan, output += kSpan) {
    Short sums[Parts];
#pragma GCC unroll 8
    for (int part = 0; part < Parts; ++part)
      sums[part] = kept * load<Short>(output + part * kLanes);
    for (int key = 0; key < count; ++key) {
      fetch_ahead<kSpan>(next + key * size);
#pragma GCC unroll 8
      for (int part = 0; part < Parts; ++part) {
        sums[part] += weights[key] * read_cache<Isa>(values + key * size + part * kLanes);
      }
    }
    std::memcpy(output, sums, sizeof sums);
  }
  if constexpr (Parts > 1) {
    weigh<Isa, Parts / 2>(weights, count, values, next, size, columns, kept, output);
  }
}

// The queries take turns at each block of the cache, so that it comes from memory once.
template <class Isa, class Cached>
void attend_few(const Head& head, const float* queries, const int32_t* positions,
                const float* sinks, int queried, float* output) {
  constexpr int kBlock = 64, kTogether = 4;
  const int64_t size = head.size;
  float scores[kBlock], peaks[kFewQueries], totals[kFewQueries];
  std::memset(output, 0, queried * size * sizeof(float));
  for (int i = 0; i < queried; ++i) peaks[i] = sinks[i], totals[i] = 1;
  const int32_t end = positions[queried - 1] + 1;
  for (int32_t first = first_key(head, positions[0]); first < end; first += kBlock) {
    const int count = end - first < kBlock ? end - first : kBlock;
    const auto* keys = static_cast<const Cached*>(head.keys) + first * size;
    const auto* values = static_cast<const Cached*>(head.values) + first * size;
    for (int i = 0; i < queried; ++i) {
      const auto score_from = [&]<int Keys>(int key) {
        for (; key + Keys <= count; key += Keys) {
          score<Isa, Keys>(queries + i * size, keys + key * size, values + key * size, size,
                           scores + key);
        }
        return key;
      };
      score_from.template operator()<1>(score_from.template operator()<kTogether>(0));
      float peak = peaks[i], total = 0;
#pragma omp simd reduction(max : peak)
      for (int key = 0; key < count; ++key) {
        const float biased = scores[key] + head.bias[first + key];
        const bool seen = uint32_t(positions[i] - first - key) < uint32_t(head.window);
        scores[key] = seen ? biased : kUnseen;
        peak = scores[key] > peak ? scores[key] : peak;
      }
#pragma omp simd reduction(+ : total)
      for (int key = 0; key < count; ++key) total += scores[key] = softmax_term(scores[key] - peak);
      const float kept = softmax_term(peaks[i] - peak);
      peaks[i] = peak, totals[i] = totals[i] * kept + total;
      const Cached* next = first + 2 * count <= end ? keys + count * size : keys;
      weigh<Isa, 8>(scores, count, values, next, size, head.value_size, kept, output + i * size);
    }
  }
  for (int i = 0; i < queried; ++i) {
    for (int64_t column = 0; column < head.value_size; ++column)
      output[i * size + column] /= totals[i];
  }
}

}  // namespace
}  // namespace mobe::cpu
