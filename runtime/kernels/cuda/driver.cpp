#include "driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace mobe::cuda {
namespace {

constexpr int kComputeCapabilityMajor = 75;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kTritonParameters = 2;  // pointers to scratch memory that our kernels never use
constexpr int64_t kLongestGrid = (int64_t{1} << 31) - 1, kWidestGrid = 65535;

void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found) throw std::runtime_error("libcuda.so.1 is missing or old: install NVIDIA's driver");
  return found;
}

template <class... Parameters>
class DriverCall {
 public:
  explicit DriverCall(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(symbol(name))) {}

  void operator()(Parameters... arguments) const {
    const int code = function_(arguments...);
    if (!code) return;
    const char* cause = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(code, &cause);
    throw std::runtime_error(std::string(name_) + ": " + (cause ? cause : "an unknown error"));
  }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

struct Loaded {
  void* function;
  unsigned shared_bytes;
  bool overlaps;  // as overlap.py describes
};

// As cuda.h declares them.
struct LaunchAttribute {
  int id = 6;  // programmatic stream serialisation
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

Loaded load(const Image& kernel) {
  int device = 0, major = 0;
  DriverCall<int*>("cuCtxGetDevice")(&device);
  DriverCall<int*, int, int>("cuDeviceGetAttribute")(&major, kComputeCapabilityMajor, device);
  if (major < 8) throw std::runtime_error("this GPU is too old: it needs compute capability 8.0");
  const Image::Code& code = major == 8 ? kernel.sm80 : major == 9 ? kernel.sm90 : kernel.later;
  void *module = nullptr, *function = nullptr;
  DriverCall<void**, const void*>("cuModuleLoadData")(&module, code.data);
  DriverCall<void**, void*, const char*>("cuModuleGetFunction")(&function, module,
                                                                kernel.name.data());
  DriverCall<void*, int, int>("cuFuncSetAttribute")(function, kMaxDynamicSharedBytes,
                                                    code.shared_bytes);
  return {function, unsigned(code.shared_bytes), major == 9};
}

// Once in each context, at its first use: a run before a capture loads all that it needs.
Loaded loaded(const Image& kernel) {
  static const DriverCall<void**> current_context("cuCtxGetCurrent");
  static std::map<std::pair<void*, const Image*>, Loaded> known;
  static std::mutex guard;
  void* context = nullptr;
  current_context(&context);
  const std::lock_guard lock(guard);
  const std::pair key(context, &kernel);
  if (!known.contains(key)) known.emplace(key, load(kernel));
  return known.at(key);
}

}  // namespace

const Image& image(const std::string& name) {
  const auto found = std::ranges::find(kImages, name, &Image::name);
  if (found != kImages.end()) return *found;
  throw std::runtime_error("this build of the library has no CUDA kernels: they need Linux");
}

void launch(const Image& kernel, Grid grid, const Queue& queue,
            std::initializer_list<Argument> arguments) {
  static const DriverCall<const LaunchConfig*, void*, void**, void**> launch_kernel(
      "cuLaunchKernelEx");
  if (int(arguments.size()) != kernel.parameters) {
    throw std::logic_error(std::string(kernel.name) + " got the wrong number of arguments");
  }
  if (grid.x > kLongestGrid || std::max(grid.y, grid.z) > kWidestGrid) {
    throw std::invalid_argument("an input is too large for the grid of a CUDA kernel");
  }
  const uint64_t null = 0;
  std::vector<const void*> addresses;
  for (const Argument& argument : arguments) addresses.push_back(&argument.bits);
  addresses.resize(addresses.size() + kTritonParameters, &null);
  const auto [function, shared_bytes, overlaps] = loaded(kernel);
  const LaunchAttribute early_start;
  const LaunchConfig config{{unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)},
                            {32u * kernel.warps, 1, 1},
                            shared_bytes,
                            queue.stream(),
                            &early_start,
                            overlaps};
  launch_kernel(&config, function, const_cast<void**>(addresses.data()), nullptr);
}

}  // namespace mobe::cuda
