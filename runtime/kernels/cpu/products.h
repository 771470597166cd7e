// Activations in blocks, and their products with one panel: what both kernels are built from.
#pragma once

#include <algorithm>
#include <memory>

#include "kernels.h"

namespace mobe::cpu {

constexpr int kChunk = 512;  // tokens at a time: bounds the scratch memory
constexpr int kBatch = 96;   // rows whose products wait on the stack

// 32 values for each of so many rows.
template <int Rows>
struct alignas(64) Values {
  float data[Rows * kTile];
};

inline const Arithmetic& arithmetic_for(const Matrix& matrix, const Settings& settings) {
  const InstructionSet& set = *settings.instructions;
  if (matrix.type == ElementType::kHalf) return set.fp16;
  if (matrix.type == ElementType::kBfloat) return set.bf16;
  return matrix.quantised() ? set.integers : set.fp32;
}

inline Panel panel_of(const Matrix& matrix, int64_t expert, int64_t panel) {
  const int64_t position = expert * matrix.panels + panel;
  const int64_t bytes = matrix.blocks * matrix.tile_bytes();
  return {.tiles = matrix.tiles + position * bytes,
          .scales = matrix.quantised() ? matrix.scales + position * matrix.groups * kTile : nullptr,
          .levels = matrix.levels,
          .bits = matrix.bits,
          .group_shift = matrix.group_shift,
          .steps = matrix.blocks,
          .next = matrix.tiles + (position + 1) * bytes};
}

// Rows of activations, encoded as the arithmetic wants them.
class Activations {
 public:
  Activations(const Arithmetic& arithmetic, int64_t rows, int64_t blocks)
      : arithmetic_(arithmetic),
        stride_(blocks * arithmetic.block_bytes),
        data_(new std::byte[rows * stride_]) {}

  // From [rows, size] floats.
  Activations(const Arithmetic& arithmetic, const float* values, int64_t rows, int64_t size,
              const Threads& threads)
      : Activations(arithmetic, rows, tiles_for(size)) {
    constexpr int64_t kRowsPerTask = 16;
    threads.for_each((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int64_t task) {
      const int64_t end = std::min(rows, (task + 1) * kRowsPerTask), whole = size / kTile;
      for (int64_t row = task * kRowsPerTask; row < end; ++row) {
        const float* source = values + row * size;
        arithmetic.encode(source, whole, address(row, 0), arithmetic.block_bytes);
        if (size % kTile) {
          Values<1> padded{};
          std::copy(source + whole * kTile, source + size, padded.data);
          store(padded.data, row, 1, whole);
        }
      }
    });
  }

  // One block of each of `count` rows.
  void store(const float* values, int64_t first_row, int64_t count, int64_t block) {
    arithmetic_.encode(values, count, address(first_row, block), stride_);
  }

  // For up to kBatch rows: `first` onwards, or those that `rows` names from `first` onwards.
  void multiply(const Panel& panel, const int32_t* rows, int64_t first, int count,
                float* products) const {
    const std::byte* pointers[kBatch];
    for (int i = 0; i < count; ++i) pointers[i] = address(rows ? rows[first + i] : first + i, 0);
    arithmetic_.multiply(panel, pointers, count, products);
  }

 private:
  std::byte* address(int64_t row, int64_t block) const {
    return data_.get() + row * stride_ + block * arithmetic_.block_bytes;
  }

  const Arithmetic& arithmetic_;
  size_t stride_;
  std::unique_ptr<std::byte[]> data_;
};

// Calls body(first, count) for batches of the rows from `begin` to `end`.
template <class Body>
void in_batches(int64_t begin, int64_t end, Body body) {
  for (int64_t first = begin; first < end; first += kBatch) {
    body(first, int(std::min<int64_t>(kBatch, end - first)));
  }
}

// Copies one panel's results into rows of `size` floats, which are every `step`th of the output.
inline void write_columns(const float* values, int64_t rows, int64_t panel, int64_t size,
                          float* output, int64_t step = 1) {
  const int64_t columns = std::min<int64_t>(kTile, size - panel * kTile);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(values + row * kTile, columns, output + row * step * size + panel * kTile);
  }
}

// output, [rows, size], is `input` times the panels that `panel_at` gives.
template <class PanelAt>
void multiply_dense(const Activations& input, int64_t rows, int64_t size, PanelAt panel_at,
                    float* output, const Threads& threads) {
  threads.for_each(tiles_for(size), [&](int64_t position) {
    const Panel panel = panel_at(position);
    Values<kBatch> products;
    in_batches(0, rows, [&](int64_t first, int count) {
      input.multiply(panel, nullptr, first, count, products.data);
      write_columns(products.data, count, position, size, output + first * size);
    });
  });
}

}  // namespace mobe::cpu
