// Checks a call's tensors and launches the program's kernels.
// It needs the TVM-FFI C ABI and the CUDA driver, and neither TVM, the CUDA runtime nor the C++ library.
#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "../../footprint.h"
#include "program.h"

namespace warptune {
namespace {

constexpr int kMaxDevices = 64;

// On the stack, and as long as the program needs.
#define WARPTUNE_ARRAY(Type, count) static_cast<Type*>(alloca((count) * sizeof(Type)))

// The driver's ABI, declared here so that building needs no CUDA toolkit.
using Handle = void*;
struct alignas(128) EncodedMap {
  uint64_t words[16];
};
struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
constexpr int kClusterDimension = 4, kProgrammaticSerialization = 6;
constexpr int kMaxDynamicShared = 8, kRelaxedCapture = 2;

struct Driver {
  int (*Init)(unsigned);
  int (*DriverGetVersion)(int*);
  int (*GetErrorString)(int, const char**);
  int (*DeviceGet)(int*, int);
  int (*DevicePrimaryCtxRetain)(Handle*, int);
  int (*CtxGetCurrent)(Handle*);
  int (*CtxSetCurrent)(Handle);
  int (*ThreadExchangeStreamCaptureMode)(int*);
  int (*StreamIsCapturing)(Handle, int*);
  int (*ModuleLoadData)(Handle*, const void*);
  int (*ModuleUnload)(Handle);
  int (*ModuleGetFunction)(Handle*, Handle, const char*);
  int (*FuncSetAttribute)(Handle, int, int);
  int (*LaunchKernelEx)(const LaunchConfig*, Handle, void**, void**);
  int (*TensorMapEncodeTiled)(EncodedMap*, int, unsigned, void*, const uint64_t*, const uint64_t*,
                              const unsigned*, const unsigned*, int, int, int, int);
  int (*TensorMapEncodeIm2col)(EncodedMap*, int, unsigned, void*, const uint64_t*, const uint64_t*,
                               const int*, const int*, unsigned, unsigned, const unsigned*, int, int, int,
                               int);
  int version;
} driver;

struct Loaded {
  bool ready;
  Handle context, *modules, *functions;
} loaded[kMaxDevices];

pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

__attribute__((format(printf, 2, 3))) int Fail(const char* kind, const char* format, ...) {
  char message[400];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

int Checked(int status, const char* action) {
  if (status == 0) return 0;
  const char* text = "unknown error";
  driver.GetErrorString(status, &text);
  return Fail("RuntimeError", "CUDA could not %s: %s", action, text);
}

int OpenDriver() {
  if (driver.version) return 0;
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return Fail("RuntimeError", "no NVIDIA driver: %s", dlerror());
#define WARPTUNE_BIND(name)                                                            \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, "cu" #name)); \
  if (!driver.name) return Fail("RuntimeError", "the NVIDIA driver is too old: it lacks cu" #name);
  WARPTUNE_BIND(Init)
  WARPTUNE_BIND(DriverGetVersion)
  WARPTUNE_BIND(GetErrorString)
  WARPTUNE_BIND(DeviceGet)
  WARPTUNE_BIND(DevicePrimaryCtxRetain)
  WARPTUNE_BIND(CtxGetCurrent)
  WARPTUNE_BIND(CtxSetCurrent)
  WARPTUNE_BIND(ThreadExchangeStreamCaptureMode)
  WARPTUNE_BIND(StreamIsCapturing)
  WARPTUNE_BIND(ModuleLoadData)
  WARPTUNE_BIND(ModuleUnload)
  WARPTUNE_BIND(ModuleGetFunction)
  WARPTUNE_BIND(FuncSetAttribute)
  WARPTUNE_BIND(LaunchKernelEx)
  WARPTUNE_BIND(TensorMapEncodeTiled)
  WARPTUNE_BIND(TensorMapEncodeIm2col)
#undef WARPTUNE_BIND
  return Checked(driver.Init(0), "start") || Checked(driver.DriverGetVersion(&driver.version), "start");
}

// Makes a device's context current for a scope, and leaves the thread as it was.
class InContext {
 public:
  explicit InContext(Handle context) : context_(context) {
    driver.CtxGetCurrent(&before_);
    if (before_ != context_) driver.CtxSetCurrent(context_);
  }
  ~InContext() {
    if (before_ != context_) driver.CtxSetCurrent(before_);
  }

 private:
  Handle context_, before_ = nullptr;
};

int FindKernels(Loaded& device) {
  if (!device.modules) {
    device.modules = static_cast<Handle*>(calloc(kProgram.module_count + kProgram.launch_count, sizeof(Handle)));
    if (!device.modules) return Fail("MemoryError", "no memory to load the kernel");
    device.functions = device.modules + kProgram.module_count;
  }
  for (int i = 0; i < kProgram.module_count; ++i) {
    const Module& module = kProgram.modules[i];
    if (module.image && !device.modules[i] &&
        Checked(driver.ModuleLoadData(&device.modules[i], module.image), "load the kernel")) {
      return -1;
    }
    for (int j = 0; j < module.launch_count; ++j) {
      const Launch& launch = module.launches[j];
      Handle* function = &device.functions[module.first_launch + j];
#ifdef __CUDACC__
      int status = cudaGetFuncBySymbol(reinterpret_cast<cudaFunction_t*>(function), launch.function);
#else
      int status = driver.ModuleGetFunction(function, device.modules[i], launch.name);
#endif
      if (Checked(status, "find the kernel") ||
          Checked(driver.FuncSetAttribute(*function, kMaxDynamicShared, launch.shared_bytes), "reserve shared memory")) {
        return -1;
      }
    }
  }
  return 0;
}

int LoadLocked(Loaded& device, int ordinal) {
  if (device.ready) return 0;
  int id;
  if (OpenDriver() || Checked(driver.DeviceGet(&id, ordinal), "find the device") ||
      Checked(driver.DevicePrimaryCtxRetain(&device.context, id), "open the device")) {
    return -1;
  }
  InContext scope(device.context);
  // The first call may come in the middle of a graph capture.
  int mode = kRelaxedCapture;
  driver.ThreadExchangeStreamCaptureMode(&mode);
  int status = FindKernels(device);
  driver.ThreadExchangeStreamCaptureMode(&mode);
  __atomic_store_n(&device.ready, status == 0, __ATOMIC_RELEASE);
  return status;
}

int Load(long long ordinal) {
  if (ordinal < 0 || ordinal >= kMaxDevices) return Fail("ValueError", "no CUDA device %lld", ordinal);
  if (__atomic_load_n(&loaded[ordinal].ready, __ATOMIC_ACQUIRE)) return 0;
  pthread_mutex_lock(&loading);
  int status = LoadLocked(loaded[ordinal], static_cast<int>(ordinal));
  pthread_mutex_unlock(&loading);
  return status;
}

struct Call {
  Footprint* tensors;
  long long m = 0, sizes[kMostSizes];
  int device = -1;

  long long At(const Linear& size) const {
    if (size.formula) return size.formula(sizes);
    return size.axis ? tensors[size.tensor].strides[size.axis] : size.base + size.per_m * m;
  }
};

const DLTensor* AsTensor(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  return value.type_index == kTVMFFIDLTensorPtr ? static_cast<const DLTensor*>(value.v_ptr) : nullptr;
}

int Place(Call& call, int index, const DLTensor& given, const char* name) {
  if (given.device.device_type != kDLCUDA) return Fail("ValueError", "%s: must be on a CUDA device", name);
  if (index == 0) call.device = given.device.device_id;
  if (given.device.device_id != call.device) {
    return Fail("ValueError", "%s: is on device cuda:%d, but %s is on cuda:%d", name, given.device.device_id,
                kProgram.tensors[0].name, call.device);
  }
  int spacing = index < kProgram.tensor_count ? kProgram.tensors[index].spacing : kDense;
  const char* fault = Locate(&given, spacing, &call.tensors[index]);
  if (!fault && index == kProgram.tensor_count - 1 && spacing == kAnyOrder) fault = Repeats(&given, &call.tensors[index]);
  if (fault) return Fail("ValueError", "%s: %s", name, fault);
  if (spacing != kBroadcast && reinterpret_cast<uintptr_t>(call.tensors[index].data) % 16) {
    return Fail("ValueError", "%s: must have 16-byte alignment", name);
  }
  return 0;
}

int AcceptSizes(Call& call, int index, const DLTensor& given) {
  const char* name = kProgram.tensors[index].name;
  if (auto* source = ReadSizes(kProgram.sources, kProgram.source_count, index, given.shape, call.sizes, &call.m)) {
    return Fail("ValueError", "%s: shape has %s = %lld, outside this kernel's range of %lld to %lld", name, source->name,
                static_cast<long long>(given.shape[source->axis]), source->min, source->max);
  }
  long long most = kProgram.buckets[kProgram.bucket_count - 1].max_m;
  return call.m > most ? Fail("ValueError", "%s: %s must be at most %lld", name, kProgram.size_name, most) : 0;
}

int Accept(Call& call, int index, const DLTensor& given) {
  const Tensor& wanted = kProgram.tensors[index];
  if (given.dtype.code != wanted.dtype_code || given.dtype.bits != wanted.dtype_bits || given.dtype.lanes != 1) {
    return Fail("ValueError", "%s: dtype must be %s", wanted.name, wanted.dtype_name);
  }
  if (given.ndim != wanted.rank) {
    return Fail("ValueError", "%s: shape must have %d axes, not %d", wanted.name, wanted.rank, given.ndim);
  }
  if (kProgram.source_count && AcceptSizes(call, index, given)) return -1;
  for (int axis = 0; axis < wanted.rank; ++axis) {
    long long extent = given.shape[axis], max_m = kProgram.buckets[kProgram.bucket_count - 1].max_m;
    if (wanted.spacing == kBroadcast && extent == 1) continue;
    if (wanted.shape[axis].per_m && !call.m) {
      if (extent < kProgram.min_m || extent > max_m) {
        return Fail("ValueError", "%s: shape has m = %lld, outside this kernel's range of %lld to %lld",
                    wanted.name, extent, kProgram.min_m, max_m);
      }
      call.m = extent;
    }
    if (extent != call.At(wanted.shape[axis])) {
      return Fail("ValueError", "%s: shape must have %lld on axis %d, not %lld", wanted.name,
                  call.At(wanted.shape[axis]), axis, extent);
    }
  }
  return Place(call, index, given, wanted.name);
}

const char* NameOf(int index) { return index < kProgram.tensor_count ? kProgram.tensors[index].name : "workspace"; }

// A block would overwrite what another has yet to read. Only a residual may be the output itself.
int RefuseOverlap(const Call& call, int written) {
  for (int i = 0; i < written; ++i) {
    const Footprint *target = &call.tensors[written], *other = &call.tensors[i];
    bool in_place = written < kProgram.tensor_count && Same(target, other) && !strncmp(NameOf(i), "residual", 8);
    if (!in_place && Overlap(target, other)) return Fail("ValueError", "%s: overlaps %s", NameOf(written), NameOf(i));
  }
  return 0;
}

// Further outputs stand just before the output.
int RefuseOutputOverlap(const Call& call) {
  for (int i = kProgram.tensor_count - 1; !strncmp(NameOf(i), "out", 3); --i) {
    if (RefuseOverlap(call, i)) return -1;
  }
  return 0;
}

int Read(Call& call, const TVMFFIAny* arguments, int count, bool fold) {
  int last = kProgram.tensor_count;
  if (count != last + 1) {
    return Fail("TypeError", "expected %d inputs, out and workspace, but got %d arguments", last - 1, count);
  }
  for (int i = 0; i <= last; ++i) {
    if (i == last && !kProgram.workspace_bytes) return RefuseOutputOverlap(call);
    const DLTensor* given = AsTensor(arguments[i]);
    if (!given) return Fail("TypeError", "%s: must be a tensor", NameOf(i));
    int64_t room[4];
    DLTensor tensor = fold && i < last && kProgram.tensors[i].folds ? Folded(given, room) : *given;
    if (i < last ? Accept(call, i, tensor) : Place(call, i, tensor, NameOf(i))) return -1;
  }
  long long& bytes = call.tensors[last].row_bytes;
  if (bytes < kProgram.workspace_bytes) {
    return Fail("ValueError", "workspace: needs %lld bytes, has %lld", kProgram.workspace_bytes, bytes);
  }
  bytes = kProgram.workspace_bytes;
  return RefuseOutputOverlap(call) || RefuseOverlap(call, last);
}

int Encode(EncodedMap* encoded, const TensorMap& map, void* data, const Call& call) {
  uint64_t extents[5], strides[4];
  extents[0] = call.At(map.extents[0]);
  uint64_t span = extents[0] * map.item_bytes;
  for (int axis = 1; axis < map.rank; ++axis) {
    extents[axis] = call.At(map.extents[axis]);
    strides[axis - 1] = call.At(map.strides[axis - 1]);
    if (!strides[axis - 1] && (extents[axis] == 1 || !map.strides[axis - 1].axis)) strides[axis - 1] = (span + 15) / 16 * 16;
    span += (extents[axis] - 1) * strides[axis - 1];
  }
  unsigned box[5];
  memcpy(box, map.box, sizeof box);
  if (int axis = map.remainder_axis) box[axis] = (extents[axis] - 1) % box[axis] + 1;
  int type = map.rounds_to_tf32 ? 11 : map.item_bytes / 2;  // Else unsigned, of 8, 16 or 32 bits.
  int swizzle = map.swizzle_bytes == 128 ? 3 : map.swizzle_bytes / 32;
  int promotion = map.promotion_bytes == 256 ? 3 : map.promotion_bytes / 64;
  int status = map.im2col ? driver.TensorMapEncodeIm2col(encoded, type, map.rank, data, extents, strides,
                                                         map.corners, map.corners + map.rank - 2, map.box[0], map.box[1],
                                                         map.steps, 0, swizzle, promotion, 0)
                          : driver.TensorMapEncodeTiled(encoded, type, map.rank, data, extents, strides, box,
                                                        map.steps, 0, swizzle, promotion, 0);
  // Drivers up to CUDA 13.1 set a descriptor bit that is wrong for tensors under 128 KiB.
  if (driver.version <= 13010 && span < 128 * 1024) encoded->words[1] &= ~(uint64_t{1} << 21);
  return Checked(status, "encode a tensor map");
}

int Start(const Launch& launch, Handle function, const Call& call, Handle stream, bool overlap) {
  int count = launch.parameter_count;
  // One more, as room to align them.
  auto room = reinterpret_cast<uintptr_t>(WARPTUNE_ARRAY(EncodedMap, count + 1));
  auto slots = reinterpret_cast<EncodedMap*>(room + -room % alignof(EncodedMap));
  void** values = WARPTUNE_ARRAY(void*, count + 1);
  int m = static_cast<int>(call.m);
  for (int i = 0; i < count; ++i) {
    const Parameter& parameter = launch.parameters[i];
    Footprint& tensor = call.tensors[parameter.tensor];
    values[i] = &slots[i];
    if (parameter.kind == kRowCount) values[i] = &m;
    else if (parameter.kind == kStride) values[i] = &tensor.strides[parameter.offset];
    else if (parameter.kind == kPointer) slots[i].words[0] = reinterpret_cast<uintptr_t>(tensor.data + parameter.offset);
    else if (parameter.kind == kFormula) slots[i].words[0] = parameter.formula(call.sizes);
    else if (Encode(&slots[i], parameter.map, tensor.data + parameter.offset, call)) return -1;
  }
  long long blocks = launch.needed_blocks ? Minimum(launch.blocks, launch.needed_blocks(call.sizes)) : launch.blocks;
  if (launch.tile_rows) {
    long long tiles = (call.m * launch.rows_per_size + launch.tile_rows - 1) / launch.tile_rows;
    blocks = tiles * launch.blocks_per_tile < blocks ? tiles * launch.blocks_per_tile : blocks;
  }
  LaunchAttribute attributes[2];
  LaunchConfig config{{static_cast<unsigned>(blocks), 1, 1}, {launch.threads, 1, 1}, launch.shared_bytes,
                      stream, attributes, 0};
  if (launch.cluster > 1) attributes[config.attribute_count++] = {kClusterDimension, {launch.cluster, 1, 1}};
  if (launch.overlaps && overlap) attributes[config.attribute_count++] = {kProgrammaticSerialization, {1}};
  return Checked(driver.LaunchKernelEx(&config, function, values, nullptr), "launch the kernel");
}

enum Overlapping { kNever, kInGraphs, kAlways };

int Run(const TVMFFIAny* arguments, int count, Overlapping when, bool fold = false) {
  Call call;
  call.tensors = WARPTUNE_ARRAY(Footprint, kProgram.tensor_count + 1);
  call.tensors[kProgram.tensor_count].data = nullptr;
  if (Read(call, arguments, count, fold) || Load(call.device)) return -1;
  const Bucket* bucket = kProgram.buckets;
  while (bucket->max_m < call.m) ++bucket;
  InContext scope(loaded[call.device].context);
  Handle stream = TVMFFIEnvGetStream(kDLCUDA, call.device);
  int overlap = when == kAlways;
  if (when == kInGraphs && Checked(driver.StreamIsCapturing(stream, &overlap), "ask about the stream")) return -1;
  const Module& module = kProgram.modules[bucket->module];
  for (int i = 0; i < module.launch_count; ++i) {
    if (Start(module.launches[i], loaded[call.device].functions[module.first_launch + i], call, stream, overlap)) return -1;
  }
  return 0;
}

}  // namespace
}  // namespace warptune

#define WARPTUNE_EXPORT extern "C" __attribute__((visibility("default")))

// run(inputs..., out, workspace)
WARPTUNE_EXPORT int __tvm_ffi_run(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {
  return warptune::Run(arguments, count, warptune::kAlways);
}

// The same, but starting only after the stream's previous kernel has ended.
WARPTUNE_EXPORT int __tvm_ffi_run_serial(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {
  return warptune::Run(arguments, count, warptune::kNever);
}

// The same as run, but a matmul's a, residuals and out may have any leading axes, whose product is m.
// It is for models that wait for the host, so it overlaps only in a graph, where that costs the host nothing.
WARPTUNE_EXPORT int __tvm_ffi_run_folded(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {
  return warptune::Run(arguments, count, warptune::kInGraphs, true);
}

// Whether the output, and with it a and the residuals, may be column slices.
WARPTUNE_EXPORT int __tvm_ffi_takes_row_strides(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIBool;
  result->v_int64 = warptune::kProgram.tensors[warptune::kProgram.tensor_count - 1].spacing != kDense;
  return 0;
}

// prepare(device) loads the kernels now, which the first call on a device would otherwise do.
WARPTUNE_EXPORT int __tvm_ffi_prepare(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {
  if (count != 1 || arguments[0].type_index != kTVMFFIInt) {
    return warptune::Fail("TypeError", "prepare takes the number of a device");
  }
  return warptune::Load(arguments[0].v_int64) ? -1 : 0;
}

// Frees the kernels' device memory. No call may be running, and no graph may hold one.
WARPTUNE_EXPORT void warptune_unload() {
  for (auto& device : warptune::loaded) {
    for (int i = 0; device.modules && i < warptune::kProgram.module_count; ++i) {
      if (device.modules[i]) warptune::driver.ModuleUnload(device.modules[i]);
    }
    free(device.modules);
    device = {};
  }
}
