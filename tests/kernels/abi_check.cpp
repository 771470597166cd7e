// Compiles only if runtime/kernels/ort_api.h agrees with the official header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "operands.h"
#include "ort_api.h"

namespace ours = mobe::ort;

// What the calling convention sees of a type.
template <class T>
constexpr size_t passed_as() {
  if constexpr (std::is_void_v<T>) {
    return 0;
  } else {
    return 2 * sizeof(T) + std::is_pointer_v<T>;
  }
}

template <class R, class... A, class S, class... B>
constexpr bool alike(R (*)(A...), S (*)(B...)) {
  return passed_as<R>() == passed_as<S>() && ((passed_as<A>() == passed_as<B>()) && ...);
}

#define ENTRY(name)                                                          \
  static_assert(ours::name.slot * sizeof(void*) == offsetof(OrtApi, name) && \
                alike(decltype(ours::name(nullptr)){}, decltype(OrtApi::name){}))

#define FIELD(type, name)                                                  \
  static_assert(offsetof(ours::type, name) == offsetof(Ort##type, name) && \
                alike(decltype(ours::type::name){}, decltype(Ort##type::name){}))

// The test appends ENTRY and FIELD lines for every function that ort_api.h declares.

static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kApiVersion < ORT_API_VERSION || sizeof(ours::CustomOp) == sizeof(OrtCustomOp));
static_assert(ours::kFail == ORT_FAIL && ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ours::kRequired == INPUT_OUTPUT_REQUIRED && ours::kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(int(mobe::ElementType::kAny) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(int(mobe::ElementType::kFloat) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(mobe::ElementType::kUint8) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(int(mobe::ElementType::kInt32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(int(mobe::ElementType::kInt64) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(int(mobe::ElementType::kHalf) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(int(mobe::ElementType::kBfloat) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
