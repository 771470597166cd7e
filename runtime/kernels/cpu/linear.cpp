#include "products.h"

namespace mobe::cpu {
namespace {

// The input has a row for each head of each token.
void multiply_by_head(const LinearOperands& operands, const Activations& input, int64_t tokens,
                      float* output, const Threads& threads) {
  const int64_t heads = operands.heads, panels = tiles_for(operands.out);
  threads.for_each(heads * panels, [&](int64_t position) {
    const Panel panel = panel_of(operands.matrix, 0, position);
    Values<kBatch> products;
    in_batches(0, tokens, [&](int64_t first, int count) {
      int32_t rows[kBatch];
      for (int i = 0; i < count; ++i) rows[i] = int32_t((first + i) * heads + position / panels);
      input.multiply(panel, rows, 0, count, products.data);
      write_columns(products.data, count, position % panels, operands.out,
                    output + rows[0] * operands.out, heads);
    });
  });
}

}  // namespace

void linear(const LinearOperands& operands, float* output, const Settings& settings,
            const Threads& threads) {
  const auto panel_at = [&](int64_t position) { return panel_of(operands.matrix, 0, position); };
  const int64_t heads = operands.heads;
  for (int64_t first = 0; first < operands.tokens; first += kChunk) {
    const int64_t tokens = std::min<int64_t>(kChunk, operands.tokens - first);
    const Activations input(
        arithmetic_for(operands.matrix, settings),
        static_cast<const float*>(operands.input.data) + first * heads * operands.in,
        tokens * heads, operands.in, threads);
    float* written = output + first * heads * operands.out;
    if (heads > 1) {
      multiply_by_head(operands, input, tokens, written, threads);
    } else {
      multiply_dense(input, tokens, operands.out, panel_at, written, threads);
    }
  }
}

}  // namespace mobe::cpu
