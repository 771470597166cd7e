// generate MODEL.onnx libmobe_ops.so TOKEN...
// Prints the 16 likeliest tokens that follow, one after another.
//   c++ -std=c++20 generate.cpp -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

int main(int count, char** arguments) {
  if (count < 4) return std::cerr << "Usage: generate MODEL LIBRARY TOKEN...\n", 2;
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[2]);
  Ort::Session session(environment, arguments[1], options);
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);

  std::vector<int64_t> fresh;
  for (int i = 3; i < count; ++i) fresh.push_back(std::stoll(arguments[i]));
  const int64_t steps = 16, capacity = int64_t(fresh.size()) + steps;

  // One buffer as both past and present makes attention append in place.
  const std::string past = "past_key_values.";
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!names[i].starts_with(past)) continue;
    const Ort::TypeInfo type = session.GetInputTypeInfo(i);
    std::vector<int64_t> shape = type.GetTensorTypeAndShapeInfo().GetShape();
    shape[0] = 1, shape[2] = capacity;
    const Ort::Value buffer = Ort::Value::CreateTensor(
        allocator, shape.data(), shape.size(), type.GetTensorTypeAndShapeInfo().GetElementType());
    binding.BindInput(names[i].c_str(), buffer);
    binding.BindOutput(("present." + names[i].substr(past.size())).c_str(), buffer);
  }

  const auto bind = [&](const char* name, const std::vector<int64_t>& row) {
    const int64_t shape[] = {1, int64_t(row.size())};
    Ort::Value value = Ort::Value::CreateTensor<int64_t>(allocator, shape, 2);
    std::ranges::copy(row, value.GetTensorMutableData<int64_t>());
    binding.BindInput(name, value);
  };
  for (int64_t step = 0, known = 0; step < steps; ++step) {
    std::vector<int64_t> positions(fresh.size());
    std::iota(positions.begin(), positions.end(), known);
    known += int64_t(fresh.size());
    bind("input_ids", fresh);
    bind("position_ids", positions);
    bind("attention_mask", std::vector<int64_t>(known, 1));
    binding.BindOutput("logits", allocator.GetInfo());
    session.Run(Ort::RunOptions(), binding);

    const Ort::Value logits = std::move(binding.GetOutputValues().back());
    const int64_t vocabulary = logits.GetTensorTypeAndShapeInfo().GetShape()[2];
    const float* last = logits.GetTensorData<float>() + (fresh.size() - 1) * vocabulary;
    fresh = {std::max_element(last, last + vocabulary) - last};
    std::cout << fresh[0] << '\n';
  }
}
