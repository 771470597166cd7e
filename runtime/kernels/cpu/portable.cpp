// Any processor. The compiler maps these vectors to what the platform always has: SSE2 or NEON.
#include "common_loops.h"

namespace mobe::cpu {
namespace {

typedef float Floats __attribute__((vector_size(16)));

struct Table {
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  typedef uint16_t Pairs __attribute__((vector_size(16)));

  static Bytes repeat(const uint8_t* levels) { return load<Bytes>(levels); }
  static Bytes pick(Bytes table, Bytes codes) {
    Bytes result;
    for (int i = 0; i < 16; ++i) result[i] = table[codes[i]];
    return result;
  }
};

template <int Bits>
struct IntegerKernel {
  static constexpr int kRows = 4;
  static constexpr int kTileBytes = Unpacker<Bits, Table>::kTileBytes;
  typedef int16_t Shorts __attribute__((vector_size(16)));
  typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef uint32_t UnsignedInts __attribute__((vector_size(16)));

  // The two signed bytes of each 16-bit lane, each widened in place.
  struct Bytes {
    Shorts even, odd;
  };

  static Bytes split(UnsignedShorts pairs) { return {Shorts(pairs << 8) >> 8, Shorts(pairs) >> 8}; }

  template <int Rows>
  static void run(const Panel& panel, const std::byte* const* rows, float* products,
                  const Prefetcher<kTileBytes>& prefetch) {
    const Unpacker<Bits, Table> unpack(panel);
    Floats sums[Rows][kTile / 4] = {};
    for (int64_t step = 0; step < panel.steps; ++step) {
      prefetch(step);
      const int64_t tile = at(panel.tile_order, step), block = at(panel.input_order, step);
      const std::byte* weights = panel.tiles + tile * kTileBytes;
      const uint16_t* halves = panel.scales + (tile >> panel.group_shift) * kTile;
      Bytes inputs[Rows][kTile / 4];
      for (int row = 0; row < Rows; ++row) {
        for (int quad = 0; quad < kTile / 4; ++quad) {
          const auto four = load<int32_t>(block_of(rows[row], block).values + 4 * quad);
          inputs[row][quad] = split(UnsignedShorts(Ints{} + four));
        }
      }
      for (int part = 0; part < kTile / 4; ++part, halves += 4) {
        Ints dots[Rows] = {};
        for (int quad = 0; quad < kTile / 4; ++quad) {
          const Bytes levels =
              split(UnsignedShorts(unpack(weights, quad * kPlaneBytes + part * 16)) ^ 0x8080);
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) {
            // Two products of signed bytes fit in 16 bits, since no input is -128.
            const Bytes& input = inputs[row][quad];
            const auto pairs = UnsignedInts(levels.even * input.even + levels.odd * input.odd);
            dots[row] += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
          }
        }
        const auto scales =
            Fp16::widen<Floats>(Ints{halves[0], halves[1], halves[2], halves[3]} << 16);
        for (int row = 0; row < Rows; ++row) {
          const float scale = block_of(rows[row], block).scale;
          sums[row][part] += __builtin_convertvector(dots[row], Floats) * scale * scales;
        }
      }
    }
    std::memcpy(products, sums, sizeof sums);
  }
};

}  // namespace

constinit const InstructionSet kPortable = instruction_set<Floats, 2, IntegerKernel>();

}  // namespace mobe::cpu
