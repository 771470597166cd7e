// AVX-512 with VNNI. A lane holds one row of the panel, so no sum ever crosses lanes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>

#include "common_loops.h"

namespace mobe::cpu {
namespace {

typedef float Floats __attribute__((vector_size(64)));

struct Table {
  typedef uint8_t Bytes __attribute__((vector_size(64)));
  typedef uint16_t Pairs __attribute__((vector_size(64)));

  static Bytes repeat(const uint8_t* levels) {
    return Bytes(_mm512_broadcast_i32x4(load<__m128i>(levels)));
  }
  static Bytes pick(Bytes table, Bytes codes) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
  }
};

template <int Bits>
struct IntegerKernel {
  static constexpr int kRows = 6;  // 12 integer and 12 float sums, of 32 registers
  static constexpr int kTileBytes = Unpacker<Bits, Table>::kTileBytes;

  template <int Rows>
  static void run(const Panel& panel, const std::byte* const* rows, float* products,
                  const Prefetcher<kTileBytes>& prefetch) {
    const Unpacker<Bits, Table> unpack(panel);
    __m512 sums[Rows][2] = {};
    for (int64_t step = 0; step < panel.steps; ++step) {
      prefetch(step);
      const int64_t tile = at(panel.tile_order, step), block = at(panel.input_order, step);
      const std::byte* weights = panel.tiles + tile * kTileBytes;
      __m512i dots[Rows][2];
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        dots[row][0] = dots[row][1] = _mm512_set1_epi32(block_of(rows[row], block).offset);
      }
#pragma GCC unroll 8
      for (int column = 0; column < kTile; column += 4) {
        const auto low = __m512i(unpack(weights, column * kTile));
        const auto high = __m512i(unpack(weights, column * kTile + 64));
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const __m512i input =
              _mm512_set1_epi32(load<int32_t>(block_of(rows[row], block).values + column));
          dots[row][0] = _mm512_dpbusd_epi32(dots[row][0], low, input);
          dots[row][1] = _mm512_dpbusd_epi32(dots[row][1], high, input);
        }
      }
      const uint16_t* scales = panel.scales + (tile >> panel.group_shift) * kTile;
      const __m512 low = _mm512_cvtph_ps(load<__m256i>(scales));
      const __m512 high = _mm512_cvtph_ps(load<__m256i>(scales + 16));
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m512 scale = _mm512_set1_ps(block_of(rows[row], block).scale);
        sums[row][0] += _mm512_cvtepi32_ps(dots[row][0]) * scale * low;
        sums[row][1] += _mm512_cvtepi32_ps(dots[row][1]) * scale * high;
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      _mm512_storeu_ps(products + row * kTile, sums[row][0]);
      _mm512_storeu_ps(products + row * kTile + 16, sums[row][1]);
    }
  }
};

}  // namespace

constinit const InstructionSet kAvx512 = instruction_set<Floats, 8, IntegerKernel>();

}  // namespace mobe::cpu
