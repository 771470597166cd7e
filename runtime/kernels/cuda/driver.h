// Launches the kernels that build.py compiled, through a driver that is found at run time.
#pragma once

#include <bit>
#include <concepts>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "kernels.h"

namespace mobe::cuda {

// A kernel with its constants fixed. build.py writes the table.
struct Image {
  std::string_view name;  // of its function too
  int parameters, warps;
  int rows, columns;  // of the output, for each program
  struct Code {
    const char* data;
    int shared_bytes;
  } sm80, sm90, later;  // the last is PTX
};

extern const std::span<const Image> kImages;

const Image& image(const std::string& name);

// The driver reads as many of its lowest bytes as the kernel's parameter has.
struct Argument {
  Argument(const void* pointer) : bits(reinterpret_cast<uintptr_t>(pointer)) {}
  Argument(std::integral auto number) : bits(uint64_t(number)) {}
  Argument(float number) : bits(std::bit_cast<uint32_t>(number)) {}

  uint64_t bits;
};

struct Grid {
  int64_t x, y = 1, z = 1;
};

constexpr int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

void launch(const Image& kernel, Grid grid, const Queue& queue,
            std::initializer_list<Argument> arguments);

}  // namespace mobe::cuda
