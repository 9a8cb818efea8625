// The tables that describe a tuned kernel to the launcher.
#ifndef WARPTUNE_PROGRAM_H_
#define WARPTUNE_PROGRAM_H_

#include "../../sizes.h"

namespace warptune {

// base + per_m * m, where m is the call's size; or with an `axis`, that stride of one of the call's tensors;
// or the value of a `formula`.
struct Linear {
  long long base, per_m;
  int tensor, axis;
  Formula formula;
};

struct Tensor {
  const char* name;
  const char* dtype_name;
  int dtype_code, dtype_bits, rank;
  int spacing;  // A Spacing of footprint.h.
  bool folds;
  Linear shape[kMostAxes];
};

struct TensorMap {
  int item_bytes, rank, swizzle_bytes, promotion_bytes;
  bool rounds_to_tf32, im2col;
  Linear extents[5], strides[4];
  unsigned box[5], steps[5];
  int corners[6];
  int remainder_axis;  // If set, the box along it is what whole boxes leave of the extent.
};

enum ParameterKind { kPointer, kTensorMap, kRowCount, kStride, kFormula };

struct Parameter {
  ParameterKind kind;
  int tensor;
  long long offset;  // Or the axis of a stride.
  TensorMap map;
  Formula formula;
};

struct Launch {
  const char* name;
  const void* function;  // Where nvcc has linked the kernel in.
  long long blocks, tile_rows, blocks_per_tile, rows_per_size;
  unsigned threads, shared_bytes, cluster;
  bool overlaps;
  int parameter_count;
  const Parameter* parameters;
  Formula needed_blocks;  // If set, the grid has no more than these.
};

// The launches of one schedule.
struct Module {
  const char* image;  // A cubin, or null where nvcc has linked the kernels in.
  int first_launch, launch_count;  // Among those of all modules.
  const Launch* launches;
};

// The module that serves every size up to max_m.
struct Bucket {
  long long max_m;
  int module;
};

struct Program {
  int tensor_count;  // The inputs and the output. The workspace follows them.
  const Tensor* tensors;
  long long workspace_bytes, min_m;
  int bucket_count;
  const Bucket* buckets;
  int module_count, launch_count;
  const Module* modules;
  int source_count;  // Of a workload with several sizes.
  const Source* sources;
  const char* size_name;
};

extern const Program kProgram;

}  // namespace warptune

#endif  // WARPTUNE_PROGRAM_H_
