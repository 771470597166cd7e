#include "entry.h"

#include <algorithm>

#include "text_attributes.h"

namespace mobe {
namespace {

class EntryCall final : public Call {
 public:
  explicit EntryCall(const MobeNode& node) : node_(node) {
    if (node.input_count > inputs.size()) throw std::invalid_argument("it has too many inputs");
    for (size_t i = 0; i < node.input_count; ++i) {
      const MobeTensor& given = node.inputs[i];
      inputs[i] = {ElementType(given.type), {given.shape, given.rank}, given.data, false};
    }
  }

 private:
  void* output(size_t position, std::span<const int64_t> shape) override {
    void* memory = node_.output(position, shape.data(), shape.size());
    return std::ranges::count(shape, 0) ? memory : granted(memory);
  }
  void* scratch(size_t bytes) override { return granted(node_.scratch(bytes)); }
  void* stream() const override { return node_.stream; }
  void run(size_t, void (*)(void*, size_t), void*) const override {
    throw std::logic_error("the C entry has no CPU threads");
  }

  static void* granted(void* memory) {
    if (!memory) throw std::runtime_error("the caller gave no memory");
    return memory;
  }

  const MobeNode& node_;
};

}  // namespace
}  // namespace mobe

const char* mobe_run_on_cuda(const MobeNode* node) {
  thread_local std::string message;
  try {
    mobe::TextAttributes attributes;
    for (const char* const* pair = node->attributes; *pair; pair += 2) {
      attributes.values[pair[0]] = pair[1];
    }
    mobe::EntryCall call(*node);
    attributes.prepare(node->name)(call);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = std::string(node->name) + ": " + error.what()).c_str();
  }
}
