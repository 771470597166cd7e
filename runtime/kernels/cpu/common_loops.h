// The loops that the compiler vectorises well enough, included by each instruction set's file.
// All of it has internal linkage and calls no library template: the linker could otherwise hand
// one set's code to another.
#pragma once

#include <cstring>

#include "attention_loops.h"
#include "instruction_set.h"
#include "integers.h"
#include "scalars.h"
#include "vectors.h"

namespace mobe::cpu {
namespace {

int64_t at(const int32_t* order, int64_t step) { return order ? order[step] : step; }

constexpr int kLine = 64;

// What one pass over a panel should fetch beside each tile, so that memory stays busy.
template <int TileBytes>
class Prefetcher {
 public:
  Prefetcher(const Panel& panel, int pass, int passes)
      : panel_(panel),
        streaming_(passes == 1),
        first_(kLines * pass / passes),
        last_(kLines * (pass + 1) / passes) {}

  void operator()(int64_t step) const {
    if (streaming_) {
      // Bound by memory: stay a few tiles ahead.
      const uintptr_t tile = coming(step);
      for (int line = 0; line < kLines; ++line) fetch<3>(tile + line * kLine);
    } else {
      // Bound by arithmetic: each pass brings its share of the next panel nearer.
      const uintptr_t tile = address(panel_.next, step);
      for (int line = first_; line < last_; ++line) fetch<2>(tile + line * kLine);
    }
  }

  uintptr_t coming(int64_t step) const {
    const int64_t ahead = step + kAhead;
    return ahead < panel_.steps ? address(panel_.tiles, at(panel_.tile_order, ahead))
                                : address(panel_.next, ahead - panel_.steps);
  }

  // Between long runs of arithmetic, which a whole tile's fetches at once would hold up.
  static void eighth(uintptr_t tile, int part) {
    for (int line = kLines * part / 8; line < kLines * (part + 1) / 8; ++line) {
      fetch<3>(tile + line * kLine);
    }
  }

 private:
  static constexpr int kLines = TileBytes / kLine;
  static constexpr int kAhead = ((TileBytes < 1024 ? 2560 : 4096) + TileBytes - 1) / TileBytes;

  // As an integer, since it may lie past the weights' end.
  uintptr_t address(const std::byte* tiles, int64_t tile) const {
    return reinterpret_cast<uintptr_t>(tiles ? tiles : panel_.tiles) + tile * TileBytes;
  }

  template <int Locality>
  static void fetch(uintptr_t line) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, Locality);
  }

  const Panel& panel_;
  bool streaming_;
  int first_, last_;
};

template <class Kernel, int Rows = Kernel::kRows, class... Arguments>
void run_rows(int count, const Arguments&... arguments) {
  if constexpr (Rows > 1) {
    if (count < Rows) return run_rows<Kernel, Rows - 1>(count, arguments...);
  }
  Kernel::template run<Rows>(arguments...);
}

// Passes over the panel with as many rows as `Kernel` holds in registers.
template <class Kernel>
void multiply(const Panel& panel, const std::byte* const* rows, int count, float* products) {
  const int passes = (count + Kernel::kRows - 1) / Kernel::kRows;
  for (int pass = 0, first = 0; pass < passes; ++pass) {
    const int last = count * (pass + 1) / passes;
    run_rows<Kernel>(last - first, panel, rows + first, products + first * kTile,
                     Prefetcher<Kernel::kTileBytes>(panel, pass, passes));
    first = last;
  }
}

// Floating-point weights. `widen` takes lanes with the wanted weight in their top bits.
struct Fp32 {
  static constexpr int kPerLane = 1;

  template <class Vector, class Lanes>
  static Vector widen(Lanes lanes) {
    return Vector(lanes);
  }
};

struct Bf16 {
  static constexpr int kPerLane = 2;

  template <class Vector, class Lanes>
  static Vector widen(Lanes lanes) {
    return Vector(lanes & ~0xffff);
  }
};

struct Fp16 {
  static constexpr int kPerLane = 2;

  // For finite values. It makes no subnormal float on the way: Intel's cores stall on those.
  template <class Vector, class Lanes>
  static Vector widen(Lanes lanes) {
    const auto normal = Vector(((lanes & 0x7fff0000) >> 3) + ((127 - 15) << 23));
    const Vector subnormal = 2.0f * normal - 0x1p-14f;  // the smaller just where it applies
    return Vector(Lanes(subnormal < normal ? subnormal : normal) | (lanes & INT32_MIN));
  }
};

template <class Vector, int MostRows, class Weight>
struct FloatKernel {
  using Lanes = decltype(Vector{} < Vector{});
  static constexpr int kRows = MostRows;
  static constexpr int kPerLane = Weight::kPerLane;
  static constexpr int kTileBytes = kTile * kTile * sizeof(float) / kPerLane;
  static constexpr int kVectors = kTile * sizeof(float) / sizeof(Vector);

  template <int Rows>
  static void run(const Panel& panel, const std::byte* const* rows, float* products,
                  const Prefetcher<kTileBytes>& prefetch) {
    Vector sums[Rows][kVectors] = {};
    for (int64_t step = 0; step < panel.steps; ++step) {
      prefetch(step);
      const std::byte* weights = panel.tiles + at(panel.tile_order, step) * kTileBytes;
      const int64_t first = at(panel.input_order, step) * kTile;
      for (int column = 0; column < kTile; column += kPerLane, weights += kTile * sizeof(float)) {
#pragma GCC unroll 2
        for (int half = 0; half < kPerLane; ++half) {
#pragma GCC unroll 16
          for (int row = 0; row < Rows; ++row) {
            const float input = load<float>(rows[row] + (first + column + half) * sizeof(float));
#pragma GCC unroll 8
            for (int part = 0; part < kVectors; ++part) {
              const Lanes lanes = load<Lanes>(weights + part * sizeof(Vector));
              sums[row][part] +=
                  input * Weight::template widen<Vector>(lanes << 16 * (kPerLane - 1 - half));
            }
          }
        }
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int part = 0; part < kVectors; ++part) {
        const Vector sum = sums[row][part];
        std::memcpy(products + row * kTile + part * (kTile / kVectors), &sum, sizeof(Vector));
      }
    }
  }
};

void copy_blocks(const float* values, int64_t count, std::byte* blocks, size_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(blocks + i * stride, values + i * kTile, kTile * sizeof(float));
  }
}

// A lane holds one row of the panel, so no sum ever crosses lanes. It adds to `products`.
template <class Isa, int Bits, int MostRows>
struct IntegerKernel {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kRows = MostRows, kTileBytes = Bits * kPlaneBytes;
  static constexpr int kLanes = kLanesOf<Floats>, kVectors = kTile / kLanes;

  template <int Rows>
  [[gnu::noinline]] static void run(const Panel& given, const std::byte* const* rows,
                                    float* products, const Prefetcher<kTileBytes>& prefetch) {
    constexpr int kParts = Isa::parts(Rows);
    const Panel panel = given;
    const Unpacker<Isa, Bits> unpack(panel);
    Floats sums[Rows][kVectors];
    std::memcpy(sums, products, sizeof sums);
    for (int64_t step = 0; step < panel.steps; ++step) {
      const uintptr_t coming = prefetch.coming(step);
      if (Bits == 8) prefetch(step);
      const int64_t tile = at(panel.tile_order, step), block = at(panel.input_order, step);
      const std::byte* weights = panel.tiles + tile * kTileBytes;
      const uint16_t* scales = panel.scales + (tile >> panel.group_shift) * kTile;
      const QuantisedBlock* inputs[Rows];
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) inputs[row] = &block_of(rows[row], block);
#pragma GCC unroll 1
      for (int first = 0; first < kVectors; first += kParts) {
        Ints dots[Rows][kParts];
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
          for (Ints& dot : dots[row])
            dot = Ints{} + (Isa::kSignedWeights ? 0 : inputs[row]->offset);
        }
        const std::byte* lanes = weights + first * sizeof(Ints);
#pragma GCC unroll 8
        for (int quad = 0; quad < kTile / 4; ++quad) {
          // Columns that share a plane follow each other. Reading one again beats keeping it.
          const int column = Bits < 8 ? quad / 2 * 4 + quad % 2 * 16 : quad * 4;
          if (quad % 2 == 0) asm("" : "+r"(lanes));
          if (Bits < 8) prefetch.eighth(coming, quad);
          typename Isa::Bytes levels[kParts];
#pragma GCC unroll 8
          for (int part = 0; part < kParts; ++part) {
            levels[part] = unpack(lanes + part * sizeof(Ints), column * kTile);
            if constexpr (Isa::kSignedWeights) levels[part] ^= 0x80;
          }
#pragma GCC unroll 8
          for (int row = 0; row < Rows; ++row) {
            const Ints input = Ints{} + load<int32_t>(inputs[row]->values + column);
#pragma GCC unroll 8
            for (int part = 0; part < kParts; ++part) {
              dots[row][part] = Isa::dot(dots[row][part], levels[part], input);
            }
          }
        }
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) {
          const Floats scale = Isa::widen(scales + (first + part) * kLanes);
#pragma GCC unroll 8
          for (int row = 0; row < Rows; ++row) {
            sums[row][first + part] +=
                __builtin_convertvector(dots[row][part], Floats) * inputs[row]->scale * scale;
          }
        }
      }
    }
    std::memcpy(products, sums, sizeof sums);
  }
};

// Many rows meet a few tiles at a time, unpacked once, while those stay in the first cache.
template <class Isa, int Bits>
void multiply_width(const Panel& panel, const std::byte* const* rows, int count, float* products) {
  constexpr int kRun = 16, kSize = kTile * kTile, kPacked = Bits * kPlaneBytes;
  using Bytes = typename Isa::Bytes;
  using Wide = IntegerKernel<Isa, 8, Isa::kRows>;
  std::memset(products, 0, count * kTile * sizeof(float));
  if (Bits == 8 && count <= 2 * Isa::kRows) return multiply<Wide>(panel, rows, count, products);
  if constexpr (Bits < 8) {
    constexpr int kMost =
        Isa::kRowsWhileUnpacking < Isa::kRows ? Isa::kRowsWhileUnpacking : Isa::kRows;
    using Narrow = IntegerKernel<Isa, Bits, kMost>;
    if (count <= Isa::kRowsWhileUnpacking) return multiply<Narrow>(panel, rows, count, products);
  }
  const Unpacker<Isa, Bits> unpack(panel);
  alignas(64) std::byte tiles[kRun * kSize];
  uint16_t scales[kRun * kTile];
  int32_t blocks[kRun];
  Panel run{tiles, scales, nullptr, 8, 0, 0, nullptr, blocks};
  for (int64_t step = 0; step < panel.steps;) {
    for (run.steps = 0; run.steps < kRun && step < panel.steps; ++run.steps, ++step) {
      const int64_t tile = at(panel.tile_order, step);
#pragma GCC unroll 32
      for (int position = 0; position < kSize; position += sizeof(Bytes)) {
        const Bytes levels = unpack(panel.tiles + tile * kPacked, position);
        std::memcpy(tiles + run.steps * kSize + position, &levels, sizeof levels);
      }
      std::memcpy(scales + run.steps * kTile, panel.scales + (tile >> panel.group_shift) * kTile,
                  kTile * sizeof(uint16_t));
      blocks[run.steps] = int32_t(at(panel.input_order, step));
    }
    run.next = step < panel.steps ? panel.tiles + at(panel.tile_order, step) * kPacked : panel.next;
    multiply<Wide>(run, rows, count, products);
  }
}

template <class Isa>
void multiply_integers(const Panel& panel, const std::byte* const* rows, int count,
                       float* products) {
  switch (panel.bits) {
    case 2:
      return multiply_width<Isa, 2>(panel, rows, count, products);
    case 3:
      return multiply_width<Isa, 3>(panel, rows, count, products);
    case 4:
      return multiply_width<Isa, 4>(panel, rows, count, products);
    case 5:
      return multiply_width<Isa, 5>(panel, rows, count, products);
    case 6:
      return multiply_width<Isa, 6>(panel, rows, count, products);
    default:
      return multiply_width<Isa, 8>(panel, rows, count, products);
  }
}

void add_bias(float* values, const float* bias, int count) {
  for (int i = 0; i < count; ++i, values += kTile) {
#pragma omp simd
    for (int lane = 0; lane < kTile; ++lane) values[lane] += bias[lane];
  }
}

void activate(float* gate, const float* up, int count, const Clamping* clamping) {
  if (!clamping) {
#pragma omp simd
    for (int i = 0; i < count * kTile; ++i) gate[i] *= up[i] / (1.0f + exponential(-gate[i]));
    return;
  }
  const float slope = clamping->slope, limit = clamping->limit;
#pragma omp simd
  for (int i = 0; i < count * kTile; ++i) {
    const float opening = gate[i] > limit ? limit : gate[i], capped = up[i] > limit ? limit : up[i];
    const float passing = 1.0f + (capped < -limit ? -limit : capped);
    gate[i] = opening * passing / (1.0f + exponential(-slope * opening));
  }
}

void accumulate(const float* products, const int32_t* rows, const float* weights, int count,
                float* sums) {
  for (int i = 0; i < count; ++i, products += kTile) {
    float* sum = sums + rows[i] * kTile;
    const float weight = weights[i];
#pragma omp simd
    for (int lane = 0; lane < kTile; ++lane) sum[lane] += weight * products[lane];
  }
}

void mix(const float* tiles, const float* weights, int64_t count, Activation activation,
         float* mixed) {
  constexpr int kSize = kTile * kTile, kRun = 4 * kTile;  // a run's sums stay in registers
  for (int first = 0; first < kSize; first += kRun) {
    float sums[kRun] = {};
    for (int64_t basis = 0; basis < count; ++basis) {
      const float *tile = tiles + basis * kSize + first, weight = weights[basis];
#pragma omp simd
      for (int i = 0; i < kRun; ++i) sums[i] += weight * tile[i];
    }
    std::memcpy(mixed + first, sums, sizeof sums);
  }
  if (activation == Activation::kSilu) {
#pragma omp simd
    for (int i = 0; i < kSize; ++i) mixed[i] /= 1.0f + exponential(-mixed[i]);
  } else if (activation == Activation::kTanh) {
#pragma omp simd
    for (int i = 0; i < kSize; ++i) mixed[i] = 1.0f - 2.0f / (1.0f + exponential(2.0f * mixed[i]));
  }
}

template <class Isa, class Weight>
constexpr Arithmetic floats() {
  using Kernel = FloatKernel<typename Isa::Floats, Isa::kFloatRows, Weight>;
  return {kTile * sizeof(float), copy_blocks, multiply<Kernel>};
}

template <class Isa, class Cached>
constexpr Attending attending() {
  return {attend_tile<Isa, Cached>, attend_few<Isa, Cached>};
}

template <class Isa>
constexpr InstructionSet instruction_set() {
  return {floats<Isa, Fp32>(),
          floats<Isa, Fp16>(),
          floats<Isa, Bf16>(),
          {sizeof(QuantisedBlock), quantise_blocks<Isa>, multiply_integers<Isa>},
          add_bias,
          activate,
          accumulate,
          mix,
          attending<Isa, float>(),
          attending<Isa, uint16_t>()};
}

}  // namespace
}  // namespace mobe::cpu
