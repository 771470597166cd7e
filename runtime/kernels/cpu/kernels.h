// The CPU kernels, as the operators see them.
#pragma once

#include "../operands.h"
#include "instruction_set.h"

namespace mobe::cpu {

// Shared: multiply a token by the pool once, for all its experts. Gathered: multiply each
// expert's tokens by its own rows.
enum class PoolWay { kAutomatic, kShared, kGathered };

struct Settings {
  const InstructionSet* instructions;
  PoolWay pool_way;
};

// The best that the processor has, unless MOBE_ISA or MOBE_POOL says otherwise.
Settings settings_from_environment();

class Threads {
 public:
  // Calls task(0) to task(count - 1), and returns when all have ended. Tasks must not throw.
  template <class Task>
  void for_each(int64_t count, Task task) const {
    run(count, [](void* state, size_t i) { (*static_cast<Task*>(state))(int64_t(i)); }, &task);
  }

 protected:
  ~Threads() = default;

 private:
  virtual void run(size_t count, void (*task)(void*, size_t), void* state) const = 0;
};

void linear(const LinearOperands& operands, float* output, const Settings& settings,
            const Threads& threads);
void look_up(const LookupOperands& operands, float* output, const Threads& threads);
// With no `clamping`, the activation is SiLU.
void experts(const ExpertsOperands& operands, const Clamping* clamping, float* output,
             const Settings& settings, const Threads& threads);
// `keys` and `values` are the present cache, and may be the past's own buffers. In latent attention
// they are one.
void attention(const AttentionOperands& operands, float scale, float* output, void* keys,
               void* values, const Settings& settings, const Threads& threads);

}  // namespace mobe::cpu
