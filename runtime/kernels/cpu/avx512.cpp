// AVX-512 with VNNI.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>

#include "common_loops.h"

namespace mobe::cpu {
namespace {

struct Avx512 : Vectors<64> {
  static constexpr int kFloatRows = 8;
  static constexpr int kRows = 6;  // 12 integer and 12 float sums, of 32 registers
  static constexpr int kRowsWhileUnpacking = 6;

  static constexpr int parts(int) { return 2; }

  static Bytes repeat(const uint8_t* levels) {
    return Bytes(_mm512_broadcast_i32x4(load<__m128i>(levels)));
  }
  static Bytes pick(Bytes table, Bytes codes) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
  }
  static Ints dot(Ints sums, Bytes weights, Ints inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
  }
  static Floats widen(const uint16_t* halves) { return _mm512_cvtph_ps(load<__m256i>(halves)); }
  static Short widen_short(const uint16_t* halves) {
    return _mm256_cvtph_ps(load<__m128i>(halves));
  }
};

}  // namespace

constinit const InstructionSet kAvx512 = instruction_set<Avx512>();

}  // namespace mobe::cpu
