#include "products.h"

namespace mobe::cpu {

void linear(const LinearOperands& operands, float* output, const Settings& settings,
            const Threads& threads) {
  const auto panel_at = [&](int64_t position) { return panel_of(operands.matrix, 0, position); };
  for (int64_t first = 0; first < operands.tokens; first += kChunk) {
    const int64_t tokens = std::min<int64_t>(kChunk, operands.tokens - first);
    const Activations input(arithmetic_for(operands.matrix, settings),
                            operands.input + first * operands.in, tokens, operands.in, threads);
    multiply_dense(input, tokens, operands.out, panel_at, output + first * operands.out, threads);
  }
}

}  // namespace mobe::cpu
