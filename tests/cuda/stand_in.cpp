// Stands in for NVIDIA's driver and runtime. Device memory is host memory, ONNX Runtime's own
// kernels do nothing, and ours go to stand_in.py. Every call that is not here just succeeds.
#include <cstdint>
#include <cstdlib>
#include <cstring>

struct Function {
  const char* image;
  const char* name;
  int shared_bytes = 48 * 1024;
};

struct LaunchConfig {
  unsigned sizes[7];  // the grid, the block and the shared memory
  void *stream, *attributes;
  unsigned attribute_count;
};

extern "C" {

int architecture = 10;
int (*on_launch)(const char* image, const char* name, const unsigned* sizes, int shared_limit,
                 void* stream, void** arguments);
void (*on_event)(const char* name, void* stream);

static thread_local int device;
static bool capturing;

static int event(const char* name, void* stream = nullptr) {
  if (on_event) on_event(name, stream);
  return 0;
}

static int handle(void** made) { return *made = new char, 0; }

int cuCtxGetCurrent(intptr_t* context) { return *context = 16 * architecture + device, 0; }
int cuCtxGetDevice(int* number) { return *number = device, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 75 ? architecture : 0, 0;
}
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refused it", 0; }
int cuModuleLoadData(const void** module, const void* image) {
  return *module = image, event("load");
}
int cuModuleGetFunction(Function** function, const char* module, const char* name) {
  return *function = new Function{module, name}, 0;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return function->shared_bytes = value, attribute != 8;
}
int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  // Only the code for sm_90 waits for the kernel before it.
  if (config->attribute_count != (architecture == 9)) return 1;
  return on_launch(function->image, function->name, config->sizes, function->shared_bytes,
                   config->stream, arguments);
}

int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetDevice(int* number) { return *number = device, 0; }
int cudaSetDevice(int number) { return device = number, 0; }
int cudaDeviceGetAttribute(int* value, int, int) { return *value = 1024, 0; }
int cudaGetDeviceProperties(char* properties, int) {
  // After the name and the identifiers. 1,024 is a fair value for every limit.
  std::memset(properties, 0, 288);
  for (int* field = (int*)(properties + 288); field < (int*)(properties + 800);) *field++ = 1024;
  *(int*)(properties + 308) = 32;  // the warp's size
  return 0;
}
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = size_t{1} << 34, 0; }
int cudaMalloc(void** memory, size_t size) {
  *memory = std::memset(std::aligned_alloc(256, size + 256 - size % 256), 0, size);
  return event("allocate");
}
int cudaMallocHost(void** memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void* memory) { return std::free(memory), 0; }
int cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  return std::memmove(to, from, size), kind == 3 ? 0 : event("copy");
}
int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void*) {
  return cudaMemcpy(to, from, size, kind);
}
int cudaStreamCreateWithFlags(void** stream, unsigned) { return handle(stream); }
int cudaStreamSynchronize(void* stream) { return event("wait", stream); }
int cudaDeviceSynchronize() { return event("wait"); }
int cudaStreamIsCapturing(void*, int* status) { return *status = capturing, 0; }
int cudaStreamBeginCapture(void* stream, int) { return capturing = true, event("begin", stream); }
int cudaStreamEndCapture(void* stream, void** graph) {
  return capturing = false, handle(graph), event("end", stream);
}
int cudaGraphInstantiate(void** graph) { return handle(graph); }
int cudaGraphLaunch(void*, void* stream) { return event("replay", stream); }
}
