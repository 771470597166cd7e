// Any processor. The compiler maps these vectors to what the platform always has: SSE2 or NEON.
#include "common_loops.h"

namespace mobe::cpu {
namespace {

struct Portable : Vectors<16> {
  static constexpr int kFloatRows = 2, kRows = 4, kRowsWhileUnpacking = 1;
  static constexpr bool kSignedWeights = true;
  using Signed = VectorOf<int16_t, 16>;
  using Quads = VectorOf<uint32_t, 16>;

  static constexpr int parts(int) { return 2; }

  static Bytes repeat(const uint8_t* levels) { return load<Bytes>(levels); }
  static Bytes pick(Bytes table, Bytes codes) {
    Bytes result;
    for (int i = 0; i < 16; ++i) result[i] = table[codes[i]];
    return result;
  }
  // Two products of signed bytes fit in 16 bits, since no input is -128.
  static Ints dot(Ints sums, Bytes weights, Ints inputs) {
    const auto even = [](auto bytes) { return Signed(Pairs(bytes) << 8) >> 8; };
    const auto odd = [](auto bytes) { return Signed(bytes) >> 8; };
    const auto pairs = Quads(even(weights) * even(inputs) + odd(weights) * odd(inputs));
    return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
  }
  static Floats widen(const uint16_t* halves) {
    return Fp16::widen<Floats>(Ints(Quads{halves[0], halves[1], halves[2], halves[3]} << 16));
  }
  static Short widen_short(const uint16_t* halves) { return widen(halves); }
};

}  // namespace

constinit const InstructionSet kPortable = instruction_set<Portable>();

}  // namespace mobe::cpu
