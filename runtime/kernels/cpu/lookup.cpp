// Rows of a packed matrix, read in place: a tied embedding is then stored once.
#include <bit>
#include <cmath>
#include <cstring>

#include "products.h"

namespace mobe::cpu {
namespace {

float from_half(uint16_t half) {
  const float magnitude = std::bit_cast<float>(uint32_t(half & 0x7fff) << 13) * 0x1p112f;
  return half >> 15 ? -magnitude : magnitude;
}

// For a row whose first lane in this tile is at `lanes`.
float element(const Matrix& matrix, const std::byte* lanes, int column) {
  const int per_lane = int(4 / matrix.element_bytes()), lane = column / per_lane;
  const std::byte* first = lanes + column % per_lane * matrix.element_bytes();
  if (!matrix.quantised()) {
    if (per_lane == 1) return *reinterpret_cast<const float*>(first + lane * kPlaneBytes);
    const auto word = *reinterpret_cast<const uint16_t*>(first + lane * kPlaneBytes);
    return matrix.type == ElementType::kHalf ? from_half(word)
                                             : std::bit_cast<float>(uint32_t(word) << 16);
  }
  int code = 0;
  for (int done = 0, width; done < matrix.bits; done += width) {
    width = int(std::bit_floor(unsigned(matrix.bits - done)));
    const int byte = int(first[(done + lane % width) * kPlaneBytes]);
    code |= (byte >> lane / width * width & ((1 << width) - 1)) << done;
  }
  return float((matrix.bits < 8 ? matrix.levels[code] : code) - 128);
}

void rotate(float* values, float scale) {
  for (int distance = 1; distance < kTile; distance *= 2) {
    for (int i = 0; i < kTile; ++i) {
      if (i & distance) continue;
      const float other = values[i + distance];
      values[i + distance] = values[i] - other;
      values[i] += other;
    }
  }
  for (int i = 0; i < kTile; ++i) values[i] *= scale / std::sqrt(float(kTile));
}

}  // namespace

void look_up(const LookupOperands& operands, float* output, const Threads& threads) {
  const Matrix& matrix = operands.matrix;
  threads.for_each(operands.count, [&](int64_t token) {
    const Panel panel = panel_of(matrix, 0, operands.ids[token] / kTile);
    const int64_t row = operands.ids[token] % kTile;
    for (int64_t block = 0; block < matrix.blocks; ++block) {
      const std::byte* lanes = panel.tiles + block * matrix.tile_bytes() + 4 * row;
      float values[kTile];
      for (int i = 0; i < kTile; ++i) values[i] = element(matrix, lanes, i);
      if (matrix.quantised()) {
        rotate(values, from_half(panel.scales[(block >> matrix.group_shift) * kTile + row]));
      }
      write_columns(values, 1, block, operands.columns, output + token * operands.columns);
    }
  });
}

}  // namespace mobe::cpu
