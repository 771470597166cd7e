/* Runs one of our operators on tensors in a GPU's memory, with no ONNX Runtime. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  int32_t type; /* ONNX's number for it, or 0 for an input that is absent */
  size_t rank;
  const int64_t* shape;
  const void* data;
} MobeTensor;

typedef struct {
  const char* name; /* such as MoBEExperts */
  size_t input_count;
  const MobeTensor* inputs;
  const char* const* attributes; /* a name, its value as text, and so on, until a null */
  void* stream;                  /* of the thread's current context */
  /* These give device memory, or null. The first output has the hidden states' type, or is fp32. */
  void* (*output)(size_t position, const int64_t* shape, size_t rank);
  void* (*scratch)(size_t bytes);
} MobeNode;

/* Queues the kernels, and waits for none. Gives null, or an error that lasts until the thread's
 * next call. */
__attribute__((visibility("default"))) const char* mobe_run_on_cuda(const MobeNode* node);

#ifdef __cplusplus
}
#endif
