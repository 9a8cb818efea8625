/* Checks the arguments, picks the bucket for m, and runs it on threads. Needs only TVM-FFI's C interface. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "../footprint.h"
#include "../sizes.h"

#define DYNAMIC (-1)
#define LINE_BYTES 64

typedef struct {
  const char *name, *dtype, *shape_text;
  uint8_t code, bits;
  int spacing, folds, ndim;
  int64_t shape[kMostAxes]; /* A negative extent is that many times m, unless the axis has a formula. */
  Formula formulas[kMostAxes];
} Argument;

typedef struct {
  void (*work)(void **tensors, const long long *sizes, void *scratch, int64_t m, int64_t thread);
  int64_t max_m, threads, scratch_bytes;
} Bucket;

/* GENERATED */

#define TENSORS ((int)(sizeof arguments / sizeof *arguments))

typedef struct {
  const Bucket *bucket;
  void **tensors;
  const long long *sizes;
  char *scratch;
  int64_t m, thread;
} Share;

#define REFUSE(...) \
  do { \
    char message[256]; \
    snprintf(message, sizeof message, __VA_ARGS__); \
    TVMFFIErrorSetRaisedFromCStr("ValueError", message); \
    return -1; \
  } while (0)

static int host_tensor(const TVMFFIAny *value, const char *name, const DLTensor **result) {
  const DLTensor *tensor;
  if (value->type_index == kTVMFFITensor) {
    tensor = (const DLTensor *)((const char *)value->v_obj + sizeof(TVMFFIObject));
  } else if (value->type_index == kTVMFFIDLTensorPtr) {
    tensor = (const DLTensor *)value->v_ptr;
  } else {
    REFUSE("%s must be a tensor", name);
  }
  if (tensor->device.device_type != kDLCPU && tensor->device.device_type != kDLCUDAHost)
    REFUSE("%s must be on the cpu device", name);
  *result = tensor;
  return 0;
}

static int check(const DLTensor *tensor, int index, long long *sizes, long long *m) {
  const Argument *wanted = &arguments[index];
  /* NumPy cannot export bfloat16 or fp8, so their bits may come as unsigned integers. */
  int as_bits = wanted->code > kDLFloat && wanted->code != kDLBool && tensor->dtype.code == kDLUInt;
  if ((tensor->dtype.code != wanted->code && !as_bits) || tensor->dtype.bits != wanted->bits ||
      tensor->dtype.lanes != 1)
    REFUSE("%s must have dtype %s", wanted->name, wanted->dtype);
  if (tensor->ndim != wanted->ndim) REFUSE("%s must have shape %s", wanted->name, wanted->shape_text);
  const Source *source = ReadSizes(sources, SOURCES, index, tensor->shape, sizes, m);
  if (source)
    REFUSE("%s has %s = %lld, outside %lld to %lld", wanted->name, source->name,
           (long long)tensor->shape[source->axis], source->min, source->max);
  if (*m > MAX_M) REFUSE("%s must be at most %d", SIZE_NAME, MAX_M);
  for (int axis = 0; axis < wanted->ndim; axis++) {
    int64_t extent = tensor->shape[axis], own = wanted->formulas[axis] ? wanted->formulas[axis](sizes) : wanted->shape[axis];
    if (wanted->spacing == kBroadcast && extent == 1) continue;
    if (own > 0) {
      if (extent != own) REFUSE("%s must have shape %s", wanted->name, wanted->shape_text);
    } else if (*m == DYNAMIC) {
      if (extent < MIN_M || extent > MAX_M)
        REFUSE("%s has m = %lld, outside %d to %d", wanted->name, (long long)extent, MIN_M, MAX_M);
      *m = extent;
    } else if (extent != -wanted->shape[axis] * *m) {
      REFUSE("%s must have shape %s with m = %lld", wanted->name, wanted->shape_text, (long long)*m);
    }
  }
  return 0;
}

static void *run_share(void *opaque) {
  Share *share = opaque;
  share->bucket->work(share->tensors, share->sizes, share->scratch, share->m, share->thread);
  return NULL;
}

/* Threads last for one call, so the library has no state and is safe to fork, unload or call twice at once. */
static void launch(const Bucket *bucket, const Footprint *places, const long long *sizes, char *scratch, int64_t m) {
  void *tensors[TENSORS];
  int64_t strides[TENSORS][4];
  for (int i = 0; i < TENSORS; i++) {
    tensors[i] = places[i].data;
    for (int axis = 0; axis < 4; axis++) strides[i][axis] = places[i].strides[axis] * 8 / arguments[i].bits;
  }
  Share shares[MAX_THREADS];
  pthread_t threads[MAX_THREADS];
  int started[MAX_THREADS];
  for (int i = 0; i < bucket->threads; i++) {
    shares[i] = (Share){bucket, tensors, sizes, scratch + i * bucket->scratch_bytes, m, i};
    if (STRIDED) memcpy(shares[i].scratch, strides, sizeof strides);
    started[i] = i > 0 && pthread_create(&threads[i], NULL, run_share, &shares[i]) == 0;
  }
  for (int i = 0; i < bucket->threads; i++) {
    if (started[i]) pthread_join(threads[i], NULL);
    else run_share(&shares[i]);
  }
}

static int run(const TVMFFIAny *values, int32_t count, int fold) {
  if (!(HAS_INSTRUCTIONS)) REFUSE("this kernel needs a processor with the %s instructions", ISA);
  if (count != TENSORS + 1) REFUSE("run takes %d arguments (%s), not %d", TENSORS + 1, SIGNATURE, count);
  const DLTensor *tensor;
  const char *fault;
  Footprint places[TENSORS + 1] = {0}, *out = &places[TENSORS - 1], *workspace = &places[TENSORS];
  long long m = DYNAMIC, sizes[kMostSizes];
  int64_t room[4];
  for (int i = 0; i < TENSORS; i++) {
    if (host_tensor(&values[i], arguments[i].name, &tensor)) return -1;
    DLTensor given = fold && arguments[i].folds ? Folded(tensor, room) : *tensor;
    if (check(&given, i, sizes, &m)) return -1;
    if ((fault = Locate(&given, arguments[i].spacing, &places[i]))) REFUSE("%s %s", arguments[i].name, fault);
  }
  if (arguments[TENSORS - 1].spacing == kAnyOrder && (fault = Repeats(tensor, out))) REFUSE("out %s", fault);
  if (m == DYNAMIC) m = MAX_M;
  /* A thread would overwrite what another has yet to read. Only a residual may be the output itself. */
  for (int at = TENSORS - 1; !strncmp(arguments[at].name, "out", 3); at--) {
    const Footprint *written = &places[at];
    for (int i = 0; i < at; i++)
      if (Overlap(written, &places[i]) && !(Same(written, &places[i]) && !strncmp(arguments[i].name, "residual", 8)))
        REFUSE("%s must not overlap %s", arguments[at].name, arguments[i].name);
  }

  if (host_tensor(&values[TENSORS], "workspace", &tensor)) return -1;
  if ((fault = Locate(tensor, 0, workspace))) REFUSE("workspace %s", fault);
  int64_t bytes = workspace->row_bytes;
  if (bytes < WORKSPACE_BYTES)
    REFUSE("workspace has %lld bytes, needs %lld", (long long)bytes, (long long)WORKSPACE_BYTES);
  workspace->row_bytes = WORKSPACE_BYTES;
  for (int i = 0; i < TENSORS; i++)
    if (Overlap(workspace, &places[i])) REFUSE("workspace must not overlap %s", arguments[i].name);
  char *scratch = workspace->data;
  scratch += -(uintptr_t)scratch % LINE_BYTES;

  const Bucket *bucket = buckets;
  while (m > bucket->max_m) bucket++;
  launch(bucket, places, sizes, scratch, m);
  return 0;
}

int __tvm_ffi_run(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  return run(values, count, 0);
}

/* The same, but a matmul's a, residuals and out may have any leading axes, whose product is m. */
int __tvm_ffi_run_folded(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  return run(values, count, 1);
}

int __tvm_ffi_takes_row_strides(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  result->type_index = kTVMFFIBool, result->v_int64 = STRIDED;
  return 0;
}
