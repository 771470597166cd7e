// Registers our operators with ONNX Runtime.
#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "operands.h"
#include "ort_api.h"

namespace mobe {
namespace {

void check(const ort::Api* api, ort::Status* status) {
  if (!status) return;
  const std::string message = ort::GetErrorMessage(api)(status);
  ort::ReleaseStatus(api)(status);
  throw std::runtime_error(message);
}

// No exception may cross into ONNX Runtime.
template <class Body>
ort::Status* reporting(const ort::Api* api, const char* source, Body body) {
  const auto status = [&](int code, const std::exception& error) {
    return ort::CreateStatus(api)(code, (std::string(source) + ": " + error.what()).c_str());
  };
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return status(ort::kInvalidArgument, error);
  } catch (const std::exception& error) {
    return status(ort::kFail, error);
  }
}

class Attributes {
 public:
  Attributes(const ort::Api* api, const ort::KernelInfo* info) : api_(api), info_(info) {}

  int64_t integer(const char* name) const {
    int64_t value = 0;
    check(api_, ort::KernelInfoGetAttribute_int64(api_)(info_, name, &value));
    return value;
  }

  int64_t integer(const char* name, int64_t fallback) const {
    int64_t value = 0;
    ort::Status* failure = ort::KernelInfoGetAttribute_int64(api_)(info_, name, &value);
    if (failure) ort::ReleaseStatus(api_)(failure);
    return failure ? fallback : value;
  }

  float real(const char* name) const {
    float value = 0;
    check(api_, ort::KernelInfoGetAttribute_float(api_)(info_, name, &value));
    return value;
  }

  // Empty if it is absent.
  std::string text(const char* name) const {
    char value[64];
    size_t size = sizeof value;
    ort::Status* failure = ort::KernelInfoGetAttribute_string(api_)(info_, name, value, &size);
    if (failure) ort::ReleaseStatus(api_)(failure);
    return failure ? "" : value;
  }

  Activation activation(const char* name) const {
    const std::string value = text(name);
    if (value.empty()) return Activation::kAbsent;
    if (value == "none") return Activation::kNone;
    if (value == "silu") return Activation::kSilu;
    if (value == "tanh") return Activation::kTanh;
    throw std::invalid_argument(std::string("unknown ") + name + " " + value);
  }

 private:
  const ort::Api* api_;
  const ort::KernelInfo* info_;
};

// One run of a node: its tensors, and the session's threads.
class Call final : public cpu::Threads {
 public:
  Call(const ort::Api* api, ort::Context* context) : api_(api), context_(context) {}

  template <size_t Count>
  std::array<Tensor, Count> inputs() const {
    std::array<Tensor, Count> tensors;
    size_t given = 0;
    check(api_, ort::KernelContext_GetInputCount(api_)(context_, &given));
    for (size_t i = 0; i < given && i < Count; ++i) {
      const ort::Value* value = nullptr;
      check(api_, ort::KernelContext_GetInput(api_)(context_, i, &value));
      if (!value) continue;
      int type = 0;
      const int64_t* shape = nullptr;
      size_t rank = 0;
      check(api_,
            ort::GetTensorElementTypeAndShapeDataReference(api_)(value, &type, &shape, &rank));
      tensors[i] = {ElementType(type), {shape, rank}, data(value)};
    }
    return tensors;
  }

  // Shaped as `like`, but for one axis, which counts from the end.
  float* output(const Tensor& like, int64_t size, int axis = -1, size_t position = 0) const {
    std::vector<int64_t> shape(like.shape.begin(), like.shape.end());
    shape.end()[axis] = size;
    ort::Value* value = nullptr;
    check(api_, ort::KernelContext_GetOutput(api_)(context_, position, shape.data(), shape.size(),
                                                   &value));
    if (!value) throw std::invalid_argument("an output is missing");
    return static_cast<float*>(data(value));
  }

 private:
  void* data(const ort::Value* value) const {
    void* pointer = nullptr;
    check(api_, ort::GetTensorMutableData(api_)(value, &pointer));
    return pointer;
  }

  void run(size_t count, void (*task)(void*, size_t), void* state) const override {
    check(api_, ort::KernelContext_ParallelFor(api_)(context_, task, count, 0, state));
  }

  const ort::Api* api_;
  ort::Context* context_;
};

struct Linear {
  static constexpr const char* kName = "MoBELinear";
  static constexpr size_t kInputs = kLinearInputs, kOutputs = 1;

  static ElementType input_type(size_t i) {
    return i == 0 ? ElementType::kFloat : ElementType::kAny;
  }
  static bool required(size_t i) { return i < 2; }

  explicit Linear(const Attributes& attributes)
      : heads(attributes.integer("heads", 1)),
        features(attributes.integer("features")),
        group_size(attributes.integer("group_size")) {}

  void compute(const Call& call) const {
    const auto inputs = call.inputs<kInputs>();
    const LinearOperands operands = linear_operands(inputs, heads, features, group_size);
    cpu::linear(operands, call.output(inputs[0], heads * features), settings, call);
  }

  int64_t heads, features, group_size;
  cpu::Settings settings = cpu::settings_from_environment();
};

struct Experts {
  static constexpr const char* kName = "MoBEExperts";
  static constexpr size_t kInputs = kExpertsInputs, kOutputs = 1;

  static ElementType input_type(size_t i) {
    if (i == 1) return ElementType::kInt64;
    return i < 3 ? ElementType::kFloat : ElementType::kAny;
  }
  static bool required(size_t i) { return i < 4; }

  explicit Experts(const Attributes& attributes)
      : width(attributes.integer("width")),
        group_size(attributes.integer("group_size")),
        basis_activations{attributes.activation("gate_basis_activation"),
                          attributes.activation("up_basis_activation"),
                          attributes.activation("down_basis_activation")} {
    const std::string activation = attributes.text("activation");
    if (activation == "clamped") {
      clamping = {attributes.real("slope"), attributes.real("limit")};
    } else if (activation != "silu") {
      throw std::invalid_argument("unknown activation " + activation);
    }
  }

  void compute(const Call& call) const {
    const auto inputs = call.inputs<kInputs>();
    const ExpertsOperands operands = experts_operands(inputs, width, group_size, basis_activations);
    cpu::experts(operands, clamping ? &*clamping : nullptr, call.output(inputs[0], operands.hidden),
                 settings, call);
  }

  int64_t width, group_size;
  std::array<Activation, 3> basis_activations;
  std::optional<Clamping> clamping;
  cpu::Settings settings = cpu::settings_from_environment();
};

struct Attention {
  static constexpr const char* kName = "MoBEAttention";
  static constexpr size_t kInputs = kAttentionInputs, kOutputs = 3;

  static ElementType input_type(size_t i) {
    return i == 5 ? ElementType::kInt32 : ElementType::kFloat;
  }
  static bool required(size_t i) { return i != 2 && i != 4 && i != 7; }

  explicit Attention(const Attributes& attributes)
      : heads(attributes.integer("num_heads")),
        window(attributes.integer("local_window_size")),
        value_size(attributes.integer("value_size", 0)),
        scale(attributes.real("scale")) {}

  void compute(const Call& call) const {
    const auto inputs = call.inputs<kInputs>();
    const AttentionOperands operands = attention_operands(inputs, heads, window, value_size);
    float* keys = call.output(inputs[3], operands.capacity, -2, 1);
    float* values = value_size ? keys : call.output(inputs[4], operands.capacity, -2, 2);
    cpu::attention(operands, scale, call.output(inputs[0], heads * operands.value_size), keys,
                   values, settings, call);
  }

  int64_t heads, window, value_size;
  float scale;
  cpu::Settings settings = cpu::settings_from_environment();
};

template <class Kernel>
const ort::CustomOp* operator_for() {
  using Op = const ort::CustomOp*;
  struct Instance {
    const ort::Api* api;
    Kernel kernel;
  };
  static const ort::CustomOp op = [] {
    ort::CustomOp table{};
    table.version = ort::kApiVersion;
    table.GetName = [](Op) { return Kernel::kName; };
    table.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
    table.GetInputType = [](Op, size_t i) { return int(Kernel::input_type(i)); };
    table.GetInputTypeCount = [](Op) { return Kernel::kInputs; };
    table.GetOutputType = [](Op, size_t) { return int(ElementType::kFloat); };
    table.GetOutputTypeCount = [](Op) { return Kernel::kOutputs; };
    table.GetInputCharacteristic = [](Op, size_t i) {
      return Kernel::required(i) ? ort::kRequired : ort::kOptional;
    };
    table.GetOutputCharacteristic = [](Op, size_t i) {
      return i < 2 ? ort::kRequired : ort::kOptional;
    };
    table.GetInputMemoryType = [](Op, size_t) { return 0; };
    table.CreateKernelV2 = [](Op, const ort::Api* api, const ort::KernelInfo* info, void** made) {
      return reporting(api, Kernel::kName, [&] { *made = new Instance{api, Kernel({api, info})}; });
    };
    table.KernelComputeV2 = [](void* made, ort::Context* context) {
      const Instance& instance = *static_cast<Instance*>(made);
      return reporting(instance.api, Kernel::kName,
                       [&] { instance.kernel.compute(Call(instance.api, context)); });
    };
    table.KernelDestroy = [](void* made) { delete static_cast<Instance*>(made); };
    return table;
  }();
  return &op;
}

ort::Domain* make_domain(const ort::Api* api) {
  ort::Domain* domain = nullptr;
  check(api, ort::CreateCustomOpDomain(api)("ai.mobe", &domain));
  check(api, ort::CustomOpDomain_Add(api)(domain, operator_for<Experts>()));
  check(api, ort::CustomOpDomain_Add(api)(domain, operator_for<Linear>()));
  check(api, ort::CustomOpDomain_Add(api)(domain, operator_for<Attention>()));
  return domain;
}

}  // namespace
}  // namespace mobe

extern "C" __attribute__((visibility("default"))) mobe::ort::Status* RegisterCustomOps(
    mobe::ort::SessionOptions* options, const mobe::ort::ApiBase* base) {
  using namespace mobe;
  const ort::Api* api = base->GetApi(ort::kApiVersion);
  if (!api) {
    return ort::CreateStatus(base->GetApi(1))(ort::kFail, "MoBE needs ONNX Runtime 1.24 or later");
  }
  return reporting(api, "MoBE", [&] {
    static ort::Domain* const domain = make_domain(api);  // must outlive every session
    check(api, ort::AddCustomOpDomain(api)(options, domain));
  });
}
