// Our operators, for any host: ONNX Runtime, or a caller of the C entry.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "operands.h"

namespace mobe {

class Attributes {
 public:
  virtual std::optional<int64_t> find_integer(const char* name) const = 0;
  virtual std::optional<float> find_real(const char* name) const = 0;
  virtual std::string text(const char* name) const = 0;  // empty if it is absent

 protected:
  ~Attributes() = default;
};

// One run of a node. It runs where its first input is.
class Call : public cpu::Threads, public cuda::Queue {
 public:
  virtual void* output(size_t position, std::span<const int64_t> shape) = 0;

  std::array<Tensor, kExpertsInputs> inputs;

 protected:
  ~Call() = default;
};

using Compute = std::function<void(Call&)>;

struct Operator {
  struct Port {
    ElementType type;
    bool required = true;
  };

  const char* name;
  std::vector<Port> inputs, outputs;
  Compute (*prepare)(const Attributes&);
};

// An operator is here once for each set of types that it takes.
std::span<const Operator> operators();

}  // namespace mobe
