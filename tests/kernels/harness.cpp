// Runs one node with no ONNX Runtime, so that it can be built for Arm or with sanitizers. Every
// tensor is an allocation of its exact size. Several callers share the node, each with two threads.
//
// Arguments: the operator, then attributes' names and values. Each request is a count of tensors
// and then those, and so is each answer. A tensor is its type, rank, shape, size in bytes and data.
#include <atomic>
#include <cstdio>
#include <future>
#include <thread>

#include "text_attributes.h"

using namespace mobe;

struct Held {
  int64_t type = 0;
  std::vector<int64_t> shape;
  std::vector<char> data;

  bool operator==(const Held&) const = default;
};

void read_into(void* data, size_t size) {
  if (size && std::fread(data, 1, size, stdin) != size) std::exit(0);
}

int64_t read_number() {
  int64_t number;
  read_into(&number, sizeof number);
  return number;
}

void write_bytes(const void* data, size_t size) {
  if (size) std::fwrite(data, 1, size, stdout);
}

void write_number(int64_t number) { write_bytes(&number, sizeof number); }

class HeldCall final : public Call {
 public:
  explicit HeldCall(const std::vector<Held>& given) {
    for (size_t i = 0; i < given.size(); ++i) {
      inputs[i] = {ElementType(given[i].type), given[i].shape, given[i].data.data()};
    }
  }

  std::map<size_t, Held> outputs;

 private:
  void* output(size_t position, std::span<const int64_t> shape) override {
    const ElementType type = position ? inputs[3].type : ElementType::kFloat;
    size_t bytes = type == ElementType::kHalf ? 2 : 4;
    for (int64_t size : shape) bytes *= size;
    outputs[position] = {int64_t(type), {shape.begin(), shape.end()}, std::vector<char>(bytes, -1)};
    return outputs[position].data.data();
  }

  void run(size_t count, void (*task)(void*, size_t), void* state) const override {
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i; (i = next++) < count;) task(state, i);
    };
    std::thread helper(work);
    work();
    helper.join();
  }

  void* scratch(size_t) override { return nullptr; }
  void* stream() const override { return nullptr; }
};

int main(int count, char** arguments) try {
  TextAttributes attributes;
  for (int i = 2; i + 1 < count; i += 2) attributes.values[arguments[i]] = arguments[i + 1];
  const Compute compute = attributes.prepare(arguments[1]);
  for (;;) {
    std::vector<Held> inputs(read_number());
    for (Held& input : inputs) {
      input.type = read_number();
      input.shape.resize(read_number());
      for (int64_t& size : input.shape) size = read_number();
      input.data.resize(read_number());
      read_into(input.data.data(), input.data.size());
    }
    const auto call = [&] {
      HeldCall held(inputs);
      compute(held);
      return held.outputs;
    };
    auto other = std::async(std::launch::async, call);
    const auto outputs = call();
    if (outputs != other.get()) throw std::logic_error("two callers got different results");
    write_number(outputs.size());
    for (const auto& [position, output] : outputs) {
      write_number(output.type);
      write_number(output.shape.size());
      for (int64_t size : output.shape) write_number(size);
      write_number(output.data.size());
      write_bytes(output.data.data(), output.data.size());
    }
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", arguments[1], error.what());
  return 1;
}
