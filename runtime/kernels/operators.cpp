#include "operators.h"

#include <stdexcept>

namespace mobe {
namespace {

template <class Value>
Value required(const std::optional<Value>& value, const char* name) {
  if (!value) throw std::invalid_argument(std::string("the attribute ") + name + " is missing");
  return *value;
}

int64_t integer(const Attributes& attributes, const char* name) {
  return required(attributes.find_integer(name), name);
}

float real(const Attributes& attributes, const char* name) {
  return required(attributes.find_real(name), name);
}

Activation basis_activation(const Attributes& attributes, const char* name) {
  const std::string value = attributes.text(name);
  if (value.empty()) return Activation::kAbsent;
  if (value == "none") return Activation::kNone;
  if (value == "silu") return Activation::kSilu;
  if (value == "tanh") return Activation::kTanh;
  throw std::invalid_argument(std::string("unknown ") + name + " " + value);
}

std::optional<Clamping> gating(const Attributes& attributes) {
  const std::string activation = attributes.text("activation");
  if (activation == "silu") return {};
  if (activation != "clamped") throw std::invalid_argument("unknown activation " + activation);
  return Clamping{real(attributes, "slope"), real(attributes, "limit")};
}

// Shaped as an input, but for one axis, which counts from the end.
void* output_like(Call& call, size_t input, int64_t size, int axis = -1, size_t position = 0) {
  std::vector<int64_t> shape(call.inputs[input].shape.begin(), call.inputs[input].shape.end());
  shape.end()[axis] = size;
  return call.output(position, shape);
}

bool is_on_cpu(const Call& call) { return call.inputs[0].on_host; }

Compute lookup(const Attributes& attributes) {
  return [rows = integer(attributes, "rows"), features = integer(attributes, "features"),
          group_size = integer(attributes, "group_size")](Call& call) {
    const LookupOperands operands = lookup_operands(call.inputs, rows, features, group_size);
    std::vector<int64_t> shape(call.inputs[0].shape.begin(), call.inputs[0].shape.end());
    shape.push_back(features);
    auto* output = static_cast<float*>(call.output(0, shape));
    if (!is_on_cpu(call)) return cuda::look_up(operands, output, call);
    cpu::look_up(operands, output, call);
  };
}

Compute linear(const Attributes& attributes) {
  return
      [heads = attributes.find_integer("heads").value_or(1),
       features = integer(attributes, "features"), group_size = integer(attributes, "group_size"),
       settings = cpu::settings_from_environment()](Call& call) {
        const LinearOperands operands = linear_operands(call.inputs, heads, features, group_size);
        void* output = output_like(call, 0, heads * features);
        if (!is_on_cpu(call)) return cuda::linear(operands, output, call);
        cpu::linear(operands, static_cast<float*>(output), settings, call);
      };
}

Compute experts(const Attributes& attributes) {
  const std::array activations{basis_activation(attributes, "gate_basis_activation"),
                               basis_activation(attributes, "up_basis_activation"),
                               basis_activation(attributes, "down_basis_activation")};
  return [activations, width = integer(attributes, "width"), clamped = gating(attributes),
          group_size = integer(attributes, "group_size"),
          settings = cpu::settings_from_environment()](Call& call) {
    const ExpertsOperands operands = experts_operands(call.inputs, width, group_size, activations);
    const Clamping* clamping = clamped ? &*clamped : nullptr;
    void* output = output_like(call, 0, operands.hidden);
    if (!is_on_cpu(call)) return cuda::experts(operands, clamping, output, call);
    cpu::experts(operands, clamping, static_cast<float*>(output), settings, call);
  };
}

Compute attention(const Attributes& attributes) {
  return [heads = integer(attributes, "num_heads"), scale = real(attributes, "scale"),
          window = integer(attributes, "local_window_size"),
          value_size = attributes.find_integer("value_size").value_or(0),
          settings = cpu::settings_from_environment()](Call& call) {
    const AttentionOperands operands = attention_operands(call.inputs, heads, window, value_size);
    void* keys = output_like(call, 3, operands.capacity, -2, 1);
    void* values = value_size ? keys : output_like(call, 4, operands.capacity, -2, 2);
    auto* output = static_cast<float*>(output_like(call, 0, heads * operands.value_size));
    if (!is_on_cpu(call)) return cuda::attention(operands, scale, output, keys, values, call);
    cpu::attention(operands, scale, output, keys, values, settings, call);
  };
}

using enum ElementType;
using Ports = std::vector<Operator::Port>;

// The first weight is required, and the rest may be absent.
Ports with_weights(Ports ports, size_t count) {
  ports.push_back({kAny});
  ports.resize(count, {kAny, false});
  return ports;
}

Operator attention_with(ElementType cache) {
  return {"MoBEAttention",
          {{kFloat},
           {kFloat},
           {kFloat, false},
           {cache},
           {cache, false},
           {kInt32},
           {kFloat},
           {kFloat, false}},
          {{kFloat}, {cache}, {cache, false}},
          attention};
}

}  // namespace

std::span<const Operator> operators() {
  static const Operator all[] = {
      {"MoBELookup", with_weights({{kInt64}}, kLookupInputs), {{kFloat}}, lookup},
      {"MoBELinear", with_weights({{kFloat}}, kLinearInputs), {{kFloat}}, linear},
      {"MoBEExperts",
       with_weights({{kFloat}, {kInt64}, {kFloat}}, kExpertsInputs),
       {{kFloat}},
       experts},
      attention_with(kFloat),
      attention_with(kHalf),
  };
  return all;
}

}  // namespace mobe
