// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "common_loops.h"

namespace mobe::cpu {
namespace {

struct Avx2 : Vectors<32> {
  static constexpr int kFloatRows = 3, kRows = 2, kRowsWhileUnpacking = 4;
  static constexpr bool kPairsSaturate = true;

  static constexpr int parts(int) { return 4; }

  static Bytes repeat(const uint8_t* levels) {
    return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(levels)));
  }
  static Bytes pick(Bytes table, Bytes codes) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
  }
  static Bytes choose(Bytes flags, int bit, Bytes set, Bytes clear) {
    const auto top = __m256i(Pairs(flags) << (7 - bit));
    return Bytes(_mm256_blendv_epi8(__m256i(clear), __m256i(set), top));
  }
  static Ints dot(Ints sums, Bytes weights, Ints inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
    sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // GCC would reorder the sums, and run out of registers
    return sums;
  }
  static Floats widen(const uint16_t* halves) { return _mm256_cvtph_ps(load<__m128i>(halves)); }
  static Short widen_short(const uint16_t* halves) { return widen(halves); }
};

}  // namespace

constinit const InstructionSet kAvx2 = instruction_set<Avx2>();

}  // namespace mobe::cpu
