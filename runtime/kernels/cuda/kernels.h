// The CUDA kernels, as the operators see them. Nothing here waits for the device or reads its
// memory, so a CUDA graph can capture all of it.
#pragma once

#include "../operands.h"

namespace mobe::cuda {

class Queue {
 public:
  virtual void* stream() const = 0;
  // Device memory for the work that this call queues.
  virtual void* scratch(size_t bytes) = 0;

 protected:
  ~Queue() = default;
};

void look_up(const LookupOperands& operands, float* output, Queue& queue);
void linear(const LinearOperands& operands, void* output, Queue& queue);
void experts(const ExpertsOperands& operands, const Clamping* clamping, void* output, Queue& queue);
void attention(const AttentionOperands& operands, float scale, float* output, void* keys,
               void* values, Queue& queue);

}  // namespace mobe::cuda
