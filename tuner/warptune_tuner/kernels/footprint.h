/* Where a call's tensors lie in memory. Both launchers hold a copy of this file. */
#include <dlpack/dlpack.h>

/* How freely a tensor may lie: densely; as columns of a wider one; with any strides but along its rows; or with any
   strides at all, and with axes of one item that stand for longer ones. */
enum Spacing { kDense, kSlice, kAnyOrder, kBroadcast };

typedef struct {
  char* data;
  long long row_bytes, rows, batches;
  long long strides[4]; /* In bytes, from the innermost axis. Of a slice: an item, a row and a batch. */
} Footprint;

/* A matrix whose rows are all of a tensor's leading axes. `room` holds its shape and strides.
   A tensor whose rows are not evenly spaced stays as it is, to be refused for its shape. */
static DLTensor Folded(const DLTensor* tensor, int64_t room[4]) {
  DLTensor matrix = *tensor;
  int last = tensor->ndim - 1;
  if (last < 0) return matrix;
  room[0] = 1, room[1] = room[2] = tensor->shape[last], room[3] = tensor->strides ? tensor->strides[last] : 1;
  for (int axis = last - 1; axis >= 0; room[0] *= tensor->shape[axis--]) {
    if (!tensor->strides || tensor->shape[axis] == 1) continue;
    if (room[0] == 1) room[2] = tensor->strides[axis];
    if (tensor->strides[axis] != room[0] * room[2]) return matrix;
  }
  matrix.ndim = 2, matrix.shape = room, matrix.strides = room + 2;
  return matrix;
}

/* A tensor of four axes with free strides counts as one row, from its first byte to its last. */
static const char* LocateFreely(const DLTensor* tensor, int spacing, Footprint* found) {
  long long item = tensor->dtype.bits / 8, dense = item;
  if (!tensor->data) return "has no memory of its own; pass a plain tensor";
  found->data = (char*)tensor->data + tensor->byte_offset;
  found->rows = found->batches = 1, found->row_bytes = item;
  for (int place = 0; place < 4; dense *= tensor->shape[3 - place++]) {
    long long extent = tensor->shape[3 - place];
    long long stride = extent == 1 ? 0 : tensor->strides ? tensor->strides[3 - place] * item : dense;
    if (stride < 0) return "must have no negative stride";
    if (spacing == kAnyOrder && !place && stride != item) return "must be contiguous along its last axis";
    if (spacing == kAnyOrder && place && stride % 16) return "must have strides that are multiples of 16 bytes";
    found->strides[place] = stride, found->row_bytes += (extent - 1) * stride;
  }
  return 0;
}

/* Of such a tensor that is written: each axis must step over all those with smaller strides. */
static const char* Repeats(const DLTensor* tensor, const Footprint* found) {
  for (int place = 1; place < 4; ++place) {
    long long reach = 0;
    for (int other = 0; other < 4; ++other) {
      if (other != place && found->strides[other] <= found->strides[place]) {
        reach += (tensor->shape[3 - other] - 1) * found->strides[other];
      }
    }
    if (tensor->shape[3 - place] > 1 && found->strides[place] <= reach) return "must have strides that keep its elements apart";
  }
  return 0;
}

/* Returns what is wrong with the tensor, or null. A slice has two or three axes. */
static const char* Locate(const DLTensor* tensor, int spacing, Footprint* found) {
  if (spacing > kSlice) return LocateFreely(tensor, spacing, found);
  int strided = spacing == kSlice;
  long long item = tensor->dtype.bits * tensor->dtype.lanes / 8, dense = item, least = item;
  int sliced = 0;
  for (int axis = tensor->ndim - 1; axis >= 0; --axis) {
    int place = tensor->ndim - 1 - axis;
    long long extent = tensor->shape[axis], stride = tensor->strides && extent > 1 ? tensor->strides[axis] * item : dense;
    if (stride != dense || (sliced && extent > 1)) {
      if (!strided) return "must be contiguous, with dense row-major strides";
      if (!place) return "must be contiguous along each row; only the strides between rows are free";
      if (stride < least) return "must have strides that keep its rows apart and in order";
      if (stride % 16) return "must be contiguous, or have strides that start its rows on 16-byte boundaries";
      sliced = 1;
    }
    if (place < 3) found->strides[place] = stride;
    least += (extent - 1) * stride, dense *= extent;
  }
  if (!tensor->data && dense) return "has no memory of its own; pass a plain tensor";
  found->data = (char*)tensor->data + tensor->byte_offset;
  if (sliced && (uintptr_t)found->data % 16) return "is a slice, so its rows must have 16-byte alignment";
  found->rows = strided ? tensor->shape[tensor->ndim - 2] : 1;
  found->batches = strided && tensor->ndim > 2 ? tensor->shape[0] : 1;
  found->row_bytes = strided ? tensor->shape[tensor->ndim - 1] * item : dense;
  if (!strided) found->strides[1] = dense;
  if (found->batches == 1) found->strides[2] = 0;
  return 0;
}

static char* End(const Footprint* f) {
  return f->data + (f->batches - 1) * f->strides[2] + (f->rows - 1) * f->strides[1] + f->row_bytes;
}

static int Same(const Footprint* f, const Footprint* g) {
  return f->data == g->data && f->row_bytes == g->row_bytes && f->strides[1] == g->strides[1] &&
         f->strides[2] == g->strides[2];
}

/* Different columns of one wider tensor interleave, and do not overlap. */
static int Overlap(const Footprint* f, const Footprint* g) {
  if (End(f) <= g->data || End(g) <= f->data) return 0;
  long long pitch = f->strides[f->rows > 1 || f->batches == 1 ? 1 : 2];
  if (pitch <= 0 || (g->rows > 1 && g->strides[1] % pitch) || f->strides[2] % pitch || g->strides[2] % pitch) return 1;
  long long first = ((g->data - f->data) % pitch + pitch) % pitch;
  return first < f->row_bytes || first + g->row_bytes > pitch;
}
