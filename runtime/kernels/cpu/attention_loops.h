// Attention's inner loops, with a running softmax over blocks of keys, which starts from the sink's
// score. Part of common_loops.h.
#pragma once

#include "instruction_set.h"
#include "scalars.h"

namespace mobe::cpu {
namespace {

constexpr int kKeys = 96;  // at a time, so that their scores and values stay in the first cache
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

template <class Vector, int Rows>
void attend_tile(const Head& head, const float* queries, const int32_t* positions,
                 const float* sinks, float* output) {
  alignas(64) float scores[kKeys * kTile], peak[kTile], total[kTile], kept[kTile];
  std::memcpy(peak, sinks, sizeof peak);
  for (float& value : total) value = 1;
  std::memset(output, 0, head.value_size * kTile * sizeof(float));
  const int32_t end = positions[kTile - 1] + 1, window = head.window;
  for (int32_t first = first_key(head, positions[0]); first < end; first += kKeys) {
    const int count = end - first < kKeys ? end - first : kKeys;
    std::memset(scores, 0, count * kTile * sizeof(float));
    add_products<Vector, Rows>(count, head.keys + first * head.size, head.size, 1, queries,
                               head.size, scores);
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
    add_products<Vector, Rows>(head.value_size, head.values + first * head.size, 1, head.size,
                               scores, count, output);
  }
  for (int64_t i = 0; i < head.value_size; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kTile; ++lane) output[i * kTile + lane] /= total[lane];
  }
}

void attend_one(const Head& head, const float* query, int32_t position, float sink, float* output) {
  const int64_t size = head.size, value_size = head.value_size;
  float scores[kKeys], peak = sink, total = 1;
  std::memset(output, 0, value_size * sizeof(float));
  for (int32_t first = first_key(head, position); first <= position; first += kKeys) {
    const int count = position - first < kKeys ? position - first + 1 : kKeys;
    const float *keys = head.keys + first * size, *values = head.values + first * size;
    const float before = peak;
    for (int key = 0; key < count; ++key) {
      float score = 0;
#pragma omp simd reduction(+ : score)
      for (int64_t i = 0; i < size; ++i) score += query[i] * keys[key * size + i];
      for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(values + key * size + i, 0, 2);
      scores[key] = score += head.bias[first + key];
      peak = score > peak ? score : peak;
    }
    const float kept = softmax_term(before - peak);
    total *= kept;
#pragma omp simd reduction(+ : total)
    for (int key = 0; key < count; ++key) total += scores[key] = softmax_term(scores[key] - peak);
    for (int64_t i = 0; i < value_size; ++i) output[i] *= kept;
    for (int key = 0; key < count; ++key) {
#pragma omp simd
      for (int64_t i = 0; i < value_size; ++i) output[i] += scores[key] * values[key * size + i];
    }
  }
  for (int64_t i = 0; i < value_size; ++i) output[i] /= total;
}

}  // namespace
}  // namespace mobe::cpu
