// Registers our operators with ONNX Runtime.
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "operators.h"
#include "ort_api.h"

namespace mobe {
namespace {

enum class Device { kCpu, kCuda };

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

class NodeAttributes final : public Attributes {
 public:
  NodeAttributes(const ort::Api* api, const ort::KernelInfo* info) : api_(api), info_(info) {}

 private:
  std::optional<int64_t> find_integer(const char* name) const override {
    int64_t value = 0;
    if (failed(ort::KernelInfoGetAttribute_int64(api_)(info_, name, &value))) return {};
    return value;
  }

  std::optional<float> find_real(const char* name) const override {
    float value = 0;
    if (failed(ort::KernelInfoGetAttribute_float(api_)(info_, name, &value))) return {};
    return value;
  }

  std::string text(const char* name) const override {
    char value[64];
    size_t size = sizeof value;
    return failed(ort::KernelInfoGetAttribute_string(api_)(info_, name, value, &size)) ? "" : value;
  }

  bool failed(ort::Status* status) const {
    if (status) ort::ReleaseStatus(api_)(status);
    return status;
  }

  const ort::Api* api_;
  const ort::KernelInfo* info_;
};

class NodeCall final : public Call {
 public:
  NodeCall(const ort::Api* api, ort::Context* context, Device device)
      : api_(api), context_(context) {
    size_t given = 0;
    check(api_, ort::KernelContext_GetInputCount(api_)(context_, &given));
    for (size_t i = 0; i < given && i < inputs.size(); ++i) {
      const ort::Value* value = input(i);
      if (!value) continue;
      int type = 0;
      const int64_t* shape = nullptr;
      size_t rank = 0;
      check(api_,
            ort::GetTensorElementTypeAndShapeDataReference(api_)(value, &type, &shape, &rank));
      inputs[i] = {ElementType(type), {shape, rank}, data(value), device == Device::kCpu};
    }
  }

  // Kernels may still be using the scratch memory. The arena lends it only to later work on the
  // same stream, as it does with that of ONNX Runtime's own kernels.
  ~NodeCall() {
    for (void* buffer : scratch_) {
      if (ort::Status* failure = ort::AllocatorFree(api_)(allocator_, buffer)) {
        ort::ReleaseStatus(api_)(failure);
      }
    }
    if (allocator_) ort::ReleaseAllocator(api_)(allocator_);
  }

 private:
  void* output(size_t position, std::span<const int64_t> shape) override {
    ort::Value* value = nullptr;
    check(api_, ort::KernelContext_GetOutput(api_)(context_, position, shape.data(), shape.size(),
                                                   &value));
    if (!value) throw std::invalid_argument("an output is missing");
    return data(value);
  }

  void* scratch(size_t bytes) override {
    const ort::MemoryInfo* memory = nullptr;
    check(api_, ort::GetTensorMemoryInfo(api_)(input(0), &memory));
    if (!allocator_)
      check(api_, ort::KernelContext_GetAllocator(api_)(context_, memory, &allocator_));
    void* buffer = nullptr;
    check(api_, ort::KernelContext_GetScratchBuffer(api_)(context_, memory, bytes, &buffer));
    return scratch_.emplace_back(buffer);
  }

  void* stream() const override {
    void* handle = nullptr;
    check(api_, ort::KernelContext_GetGPUComputeStream(api_)(context_, &handle));
    return handle;
  }

  void run(size_t count, void (*task)(void*, size_t), void* state) const override {
    check(api_, ort::KernelContext_ParallelFor(api_)(context_, task, count, 0, state));
  }

  const ort::Value* input(size_t position) const {
    const ort::Value* value = nullptr;
    check(api_, ort::KernelContext_GetInput(api_)(context_, position, &value));
    return value;
  }

  void* data(const ort::Value* value) const {
    void* pointer = nullptr;
    check(api_, ort::GetTensorMutableData(api_)(value, &pointer));
    return pointer;
  }

  const ort::Api* api_;
  ort::Context* context_;
  ort::Allocator* allocator_ = nullptr;
  std::vector<void*> scratch_;
};

struct Registration : ort::CustomOp {
  struct Instance {
    const ort::Api* api;
    const Registration& registration;
    Compute compute;
  };

  static const Registration& of(const ort::CustomOp* op) {
    return *static_cast<const Registration*>(op);
  }

  Registration(const Operator& given, Device on) : ort::CustomOp{}, kind(given), device(on) {
    using Op = const ort::CustomOp*;
    version = ort::kApiVersion;
    GetName = [](Op op) { return of(op).kind.name; };
    GetExecutionProviderType = [](Op op) -> const char* {
      return of(op).device == Device::kCpu ? "CPUExecutionProvider" : "CUDAExecutionProvider";
    };
    GetInputType = [](Op op, size_t i) { return int(of(op).kind.inputs[i].type); };
    GetInputTypeCount = [](Op op) { return of(op).kind.inputs.size(); };
    GetOutputType = [](Op op, size_t i) { return int(of(op).kind.outputs[i].type); };
    GetOutputTypeCount = [](Op op) { return of(op).kind.outputs.size(); };
    GetInputCharacteristic = [](Op op, size_t i) {
      return of(op).kind.inputs[i].required ? ort::kRequired : ort::kOptional;
    };
    GetOutputCharacteristic = [](Op op, size_t i) {
      return of(op).kind.outputs[i].required ? ort::kRequired : ort::kOptional;
    };
    GetInputMemoryType = [](Op, size_t) { return 0; };
    CreateKernelV2 = [](Op op, const ort::Api* api, const ort::KernelInfo* info, void** made) {
      const Operator& kind = of(op).kind;
      return reporting(api, kind.name, [&] {
        *made = new Instance{api, of(op), kind.prepare(NodeAttributes(api, info))};
      });
    };
    KernelComputeV2 = [](void* made, ort::Context* context) {
      const Instance& instance = *static_cast<Instance*>(made);
      return reporting(instance.api, instance.registration.kind.name, [&] {
        NodeCall call(instance.api, context, instance.registration.device);
        instance.compute(call);
      });
    };
    KernelDestroy = [](void* made) { delete static_cast<Instance*>(made); };
  }

  const Operator& kind;
  Device device;
};

ort::Domain* make_domain(const ort::Api* api) {
  static std::deque<Registration> registrations;
  ort::Domain* domain = nullptr;
  check(api, ort::CreateCustomOpDomain(api)("ai.mobe", &domain));
  for (const Operator& kind : operators()) {
    for (Device device : {Device::kCpu, Device::kCuda}) {
      check(api, ort::CustomOpDomain_Add(api)(domain, &registrations.emplace_back(kind, device)));
    }
  }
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
