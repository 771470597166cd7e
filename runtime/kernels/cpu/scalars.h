// Small functions that vectorise. Part of common_loops.h.
#pragma once

#include <cstdint>
#include <cstring>

namespace mobe::cpu {
namespace {

template <class To>
To load(const void* address) {
  To value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class To, class From>
To bits(From value) {
  return __builtin_bit_cast(To, value);
}

// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float kRounder = 12582912.0f;

// exp(x) as 2^n · exp(r) with |r| <= ln(2) / 2, where seven terms of the series are exact to fp32.
float exponential(float x) {
  x = x < -87.0f ? -87.0f : x;
  x = x > 87.0f ? 87.0f : x;
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  float series = 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return series * bits<float>((bits<uint32_t>(shifted) + 127) << 23);
}

}  // namespace
}  // namespace mobe::cpu
