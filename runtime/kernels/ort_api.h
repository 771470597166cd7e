// The few entries of ONNX Runtime's C API that this library calls. No wheel ships the official
// header; tests/kernels/abi_check.cpp holds these declarations against it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mobe::ort {

constexpr uint32_t kApiVersion = 24;

struct Status;
struct Value;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct Context;
struct MemoryInfo;
struct Allocator;
struct Api;  // a table of function pointers

constexpr int kFail = 1;
constexpr int kInvalidArgument = 2;
constexpr int kRequired = 0;
constexpr int kOptional = 1;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, Context*);
  void* InferOutputShapeFn;
  void* versions_and_aliases[6];
};

template <size_t Slot, class Signature>
struct Entry {
  static constexpr size_t slot = Slot;
  Signature* operator()(const Api* api) const {
    return reinterpret_cast<Signature* const*>(api)[Slot];
  }
};

constexpr Entry<0, Status*(int, const char*)> CreateStatus;
constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
constexpr Entry<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Entry<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Entry<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Entry<76, Status*(Allocator*, void*)> AllocatorFree;
constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, size_t*)>
    KernelInfoGetAttribute_string;
constexpr Entry<88, Status*(const Context*, size_t*)> KernelContext_GetInputCount;
constexpr Entry<90, Status*(const Context*, size_t, const Value**)> KernelContext_GetInput;
constexpr Entry<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)>
    KernelContext_GetOutput;
constexpr Entry<93, void(Status*)> ReleaseStatus;
constexpr Entry<132, void(Allocator*)> ReleaseAllocator;
constexpr Entry<193, Status*(const Context*, void**)> KernelContext_GetGPUComputeStream;
constexpr Entry<194, Status*(const Value*, const MemoryInfo**)> GetTensorMemoryInfo;
constexpr Entry<253, Status*(const Context*, const MemoryInfo*, Allocator**)>
    KernelContext_GetAllocator;
constexpr Entry<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;
constexpr Entry<277, Status*(const Context*, const MemoryInfo*, size_t, void**)>
    KernelContext_GetScratchBuffer;
constexpr Entry<414, Status*(const Value*, int*, const int64_t**, size_t*)>
    GetTensorElementTypeAndShapeDataReference;

}  // namespace mobe::ort
