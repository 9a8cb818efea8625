// A stand-in for libcuda. A module's image is the path of a library of kernels compiled for the host.
#include <dlfcn.h>

#include <memory>
#include <sstream>

#include "instructions.h"

namespace {
constexpr int kInvalid = 1, kFault = 700;
std::unique_ptr<Work> capture;
double clock_ms;
std::map<const void*, unsigned> shared_limits;

int Enqueue(std::function<void()> work) {
  if (capture) return capture->push_back(work), 0;
  machine.error.clear();
  work();
  return machine.error.empty() ? 0 : kFault;
}

int Refuse(const char* why) { return machine.error = why, kInvalid; }

int Launch(const KernelEntry* kernel, unsigned blocks, unsigned threads, unsigned shared_bytes, unsigned cluster,
           bool early, void** values) {
  if (!blocks || blocks % cluster || threads > 1024 || shared_bytes > shared_limits[kernel]) return Refuse("bad launch");
  std::vector<std::vector<long double>> copies;
  for (int i = 0; i < kernel->count; ++i) memcpy(copies.emplace_back(kernel->sizes[i] / 16 + 1).data(), values[i], kernel->sizes[i]);
  return Enqueue([=]() mutable {
    std::vector<void*> pointers;
    for (auto& copy : copies) pointers.push_back(copy.data());
    machine.kernel = kernel, machine.values = pointers.data(), machine.may_start_early = early;
    machine.in_flight.clear();
    gridDim.x = blocks, clock_ms += 1;
    try {
      for (unsigned first = 0; first < blocks && machine.error.empty(); first += cluster) RunCluster(first, cluster, threads, shared_bytes);
    } catch (const std::string& message) {
      machine.error = message;
    }
  });
}

int Encode(Map* map, int type, unsigned rank, void* data, const uint64_t* extents, const uint64_t* strides,
           const unsigned* steps, int swizzle, unsigned line_items) {
  *map = {static_cast<uint8_t*>(data), 0, {type == 11 ? 4u : 1u << type}, {}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}};
  map->rank = rank, map->swizzle_bytes = 16 << swizzle, map->rounds = type == 11;
  if (reinterpret_cast<uintptr_t>(data) % 16 || line_items * map->strides[0] != map->swizzle_bytes) return Refuse("bad map");
  for (unsigned axis = 0; axis < rank; ++axis) {
    map->extents[axis] = extents[axis], map->steps[axis] = steps[axis];
    if (axis && (map->strides[axis] = strides[axis - 1]) % 16) return Refuse("bad stride");
    if (!extents[axis] || steps[axis] > 8) return Refuse("bad axis");
  }
  return 0;
}
}  // namespace

extern "C" {
Index threadIdx, blockIdx, gridDim;

const void* decode(const char* text) {
  static std::map<std::string, Action> actions;
  std::istringstream in(text);
  std::string name;
  auto instruction = new Instruction;
  in >> instruction->guard >> name;
  for (long place; in >> place;) instruction->places.push_back(place);
  instruction->action = actions.count(name) ? actions[name] : actions[name] = Compile(name);
  return instruction;
}
void emulate(const void* decoded, const Argument* arguments) {
  auto& instruction = *static_cast<const Instruction*>(decoded);
  if (instruction.guard < 0 || *static_cast<const uint32_t*>(arguments[instruction.guard].at)) {
    instruction.action({instruction.places, arguments});
  }
}
unsigned __cvta_generic_to_shared(void*) { return machine.thread->rank << 24 | kSharedBase; }
void __syncthreads() { Pass(ThisBlock().gate, 32 * ThisBlock().warps.size()); }
void __syncwarp(unsigned) { Pass(ThisWarp().gate, 32); }

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, value) int name(int* result) { return *result = value, 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuDeviceGetPCIBusId)
GIVES(cuDriverGetVersion, 13000) GIVES(cuDeviceGetCount, 1) GIVES(cuDeviceGet, 0) GIVES(cuDeviceTotalMem_v2, 1 << 30)

int cuGetErrorString(int, const char** text) { return *text = machine.error.c_str(), 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Emulator"), 0; }
int cuDeviceGetAttribute(int* value, int attribute) {
  return *value = std::map<int, int>{{16, 4}, {38, 4096}, {75, 9}, {76, 0}, {97, 227 * 1024}}.at(attribute), 0;
}

int cuMemAlloc_v2(void** address, size_t size) {
  *address = aligned_alloc(256, (size + 255) / 256 * 256);
  return machine.allocations[reinterpret_cast<uintptr_t>(*address)] = size, 0;
}
int cuMemFree_v2(void* address) { return machine.allocations.erase(reinterpret_cast<uintptr_t>(address)), free(address), 0; }
int cuMemsetD8Async(void* at, int byte, size_t size) { return memset(at, byte, size), 0; }
int cuMemsetD2D8Async(char* at, size_t pitch, int byte, size_t size, size_t rows) {
  for (size_t row = 0; row < rows; ++row) memset(at + row * pitch, byte, size);
  return 0;
}
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemsetD8_v2(void* at, int byte, size_t size) { return memset(at, byte, size), 0; }
int cuMemcpyDtoD_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
struct Copy2d {
  struct {
    size_t x, y;
    int kind;
    char *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};
int cuMemcpy2D_v2(const Copy2d* copy) {
  auto& [from, to, width, height] = *copy;
  if (from.kind != 2 || to.kind != 1 || width > from.pitch || width > to.pitch) return Refuse("bad copy");
  for (size_t row = 0; row < height; ++row) memcpy(to.host + row * to.pitch, from.device + row * from.pitch, width);
  return 0;
}
int cuMemcpyDtoH_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyHtoD_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }

int cuModuleLoadData(void** module, const char* path) { return (*module = dlopen(path, RTLD_NOW)) ? 0 : Refuse(dlerror()); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, (std::string("entry_") + name).c_str())) ? 0 : Refuse(name);
}
int cuFuncSetAttribute(void* function, int, unsigned bytes) { return shared_limits[function] = bytes, 0; }
int cuLaunchKernel(const KernelEntry* kernel, unsigned blocks, int, int, unsigned threads, int, int, int, void*, void** values) {
  return Launch(kernel, blocks, threads, 0, 1, false, values);
}
struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  unsigned (*attributes)[18];
  unsigned count;
};
int overlapping_launches;
int cuLaunchKernelEx(const Config* config, const KernelEntry* kernel, void** values) {
  std::map<unsigned, unsigned> given{{4, 1}, {6, 0}};
  for (unsigned i = 0; i < config->count; ++i) given[config->attributes[i][0]] = config->attributes[i][2];
  overlapping_launches += given[6];
  return Launch(kernel, config->grid[0], config->block[0], config->shared_bytes, given[4], given[6], values);
}

int cuTensorMapEncodeTiled(Map* map, int type, unsigned rank, void* data, const uint64_t* extents, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int, int swizzle) {
  int status = Encode(map, type, rank, data, extents, strides, steps, swizzle, box[0]);
  std::copy(box, box + rank, map->box);
  return *std::max_element(box, box + rank) > 256 ? Refuse("bad box") : status;
}
int cuTensorMapEncodeIm2col(Map* map, int type, unsigned rank, void* data, const uint64_t* extents, const uint64_t* strides,
                            const int* lower, const int* upper, unsigned channels, unsigned pixels, const unsigned* steps,
                            int, int swizzle) {
  int status = Encode(map, type, rank, data, extents, strides, steps, swizzle, channels);
  map->im2col = true, map->box[0] = channels, map->box[1] = pixels;
  std::copy_n(lower, rank - 2, map->lower), std::copy_n(upper, rank - 2, map->upper);
  return status;
}

int cuStreamBeginCapture_v2() { return capture = std::make_unique<Work>(), 0; }
int cuStreamIsCapturing(void*, int* status) { return *status = bool(capture), 0; }
int cuStreamEndCapture(void*, Work** graph) { return *graph = capture.release(), 0; }
int cuGraphInstantiateWithFlags(Work** executable, Work* graph) { return *executable = graph, 0; }
int cuGraphExecDestroy(Work* graph) { return delete graph, 0; }
int cuGraphLaunch(Work* graph) {
  return Enqueue([=] {
    for (auto& work : *graph) work();
  });
}
int cuEventCreate(double** event) { return *event = new double, 0; }
int cuEventRecord(double* event) { return *event = clock_ms, 0; }
int cuEventElapsedTime(float* ms, double* start, double* end) { return *ms = *end - *start, 0; }
}
