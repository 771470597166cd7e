// What each instruction set builds on. Part of common_loops.h. A set adds:
//   kFloatRows, kRows     the rows of activations whose float or integer sums its registers hold
//   kRowsWhileUnpacking   for more rows than this, narrow weights are unpacked first
//   parts(rows)           how many vectors of a tile's 32 rows it multiplies at once
//   repeat, pick          a lookup in 16 bytes
//   dot                   adds to each lane the product of its four weights and four inputs
//   widen, widen_short    fp16 to `Floats` and to `Short`
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace mobe::cpu {
namespace {

template <class Element, int Size>
struct Sized {
  typedef Element Type __attribute__((vector_size(Size)));
};

template <class Element, int Size>
using VectorOf = typename Sized<Element, Size>::Type;

template <class Vector>
constexpr int kLanesOf = sizeof(Vector) / 4;

// Lane i takes lane i ^ Distance.
template <size_t Distance, class Vector>
Vector swapped(Vector values) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) {
    return Vector{values[Lane ^ Distance]...};
  }(std::make_index_sequence<kLanesOf<Vector>>());
}

// All the lanes, joined into one.
template <size_t Distance = 1, class Vector, class Join>
auto folded(Vector values, Join join) {
  if constexpr (Distance == kLanesOf<Vector>) {
    return values[0];
  } else {
    return folded<2 * Distance>(join(values, swapped<Distance>(values)), join);
  }
}

template <int Size>
struct Vectors {
  using Floats = VectorOf<float, Size>;
  using Ints = VectorOf<int32_t, Size>;
  using Pairs = VectorOf<uint16_t, Size>;
  using Bytes = VectorOf<uint8_t, Size>;
  using Short = VectorOf < float, Size<32 ? Size : 32>;  // divides every head

  static constexpr bool kSignedWeights = false;
  static constexpr bool kPairsSaturate = false;  // two neighbouring products, in 16 bits

  // Each byte from `set` or from `clear`, by that bit of its flags.
  static Bytes choose(Bytes flags, int bit, Bytes set, Bytes clear) {
    const auto mask = uint8_t(1 << bit);
    return (flags & mask) != 0 ? set : clear;
  }
};

}  // namespace
}  // namespace mobe::cpu
