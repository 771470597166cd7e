// Arm NEON with dot products.
#include <arm_neon.h>

#include "common_loops.h"

namespace mobe::cpu {
namespace {

struct Neon : Vectors<16> {
  static constexpr int kFloatRows = 3, kRows = 4, kRowsWhileUnpacking = 2;
  static constexpr bool kSignedWeights = true;

  static constexpr int parts(int rows) { return rows == 1 ? 8 : 4; }

  static Bytes repeat(const uint8_t* levels) { return load<Bytes>(levels); }
  static Bytes pick(Bytes table, Bytes codes) {
    return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
  }
  static Ints dot(Ints sums, Bytes weights, Ints inputs) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
  }
  static Floats widen(const uint16_t* halves) {
    return Floats(vcvt_f32_f16(load<float16x4_t>(halves)));
  }
  static Short widen_short(const uint16_t* halves) { return widen(halves); }
};

}  // namespace

constinit const InstructionSet kNeon = instruction_set<Neon>();

}  // namespace mobe::cpu
