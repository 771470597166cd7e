// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "common_loops.h"

namespace mobe::cpu {
namespace {

typedef float Floats __attribute__((vector_size(32)));

struct Table {
  typedef uint8_t Bytes __attribute__((vector_size(32)));
  typedef uint16_t Pairs __attribute__((vector_size(32)));

  static Bytes repeat(const uint8_t* levels) {
    return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(levels)));
  }
  static Bytes pick(Bytes table, Bytes codes) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
  }
};

template <int Bits>
struct IntegerKernel {
  static constexpr int kRows = 4;
  static constexpr int kTileBytes = Unpacker<Bits, Table>::kTileBytes;

  // Half the panel's rows against one block. The byte product saturates if one side reaches 255,
  // so the weights are made signed, and their sign moves over to the input.
  template <int Rows>
  static void half_tile(const Unpacker<Bits, Table>& unpack, const std::byte* weights, int half,
                        const uint16_t* scales, const std::byte* const* rows, int64_t block,
                        float* products) {
    const __m256i zero_point = _mm256_set1_epi8(-128), ones = _mm256_set1_epi16(1);
    __m256i dots[Rows][2] = {};
#pragma GCC unroll 1
    for (int column = 0; column < kTile; column += 4) {
#pragma GCC unroll 2
      for (int part = 0; part < 2; ++part) {
        const __m256i levels =
            __m256i(unpack(weights, column * kTile + half * 64 + part * 32)) ^ zero_point;
        const __m256i magnitudes = _mm256_abs_epi8(levels);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const __m256i input =
              _mm256_set1_epi32(load<int32_t>(block_of(rows[row], block).values + column));
          const __m256i pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(input, levels));
          dots[row][part] = _mm256_add_epi32(dots[row][part], _mm256_madd_epi16(pairs, ones));
        }
      }
    }
#pragma GCC unroll 2
    for (int part = 0; part < 2; ++part) {
      const __m256 scale = _mm256_cvtph_ps(load<__m128i>(scales + part * 8));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        float* sum = products + row * kTile + part * 8;
        const __m256 dot = _mm256_cvtepi32_ps(dots[row][part]) * block_of(rows[row], block).scale;
        _mm256_storeu_ps(sum, _mm256_fmadd_ps(dot, scale, _mm256_loadu_ps(sum)));
      }
    }
  }

  template <int Rows>
  static void run(const Panel& panel, const std::byte* const* rows, float* products,
                  const Prefetcher<kTileBytes>& prefetch) {
    const Unpacker<Bits, Table> unpack(panel);
    std::memset(products, 0, Rows * kTile * sizeof(float));
    for (int64_t step = 0; step < panel.steps; ++step) {
      prefetch(step);
      const int64_t tile = at(panel.tile_order, step), block = at(panel.input_order, step);
      const std::byte* weights = panel.tiles + tile * kTileBytes;
      const uint16_t* scales = panel.scales + (tile >> panel.group_shift) * kTile;
      half_tile<Rows>(unpack, weights, 0, scales, rows, block, products);
      half_tile<Rows>(unpack, weights, 1, scales + 16, rows, block, products + 16);
    }
  }
};

}  // namespace

constinit const InstructionSet kAvx2 = instruction_set<Floats, 3, IntegerKernel>();

}  // namespace mobe::cpu
