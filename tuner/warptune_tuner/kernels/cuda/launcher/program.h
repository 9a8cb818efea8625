// The tables that describe a tuned kernel to the launcher.
#ifndef WARPTUNE_PROGRAM_H_
#define WARPTUNE_PROGRAM_H_

namespace warptune {

// base + per_m * m
struct Linear {
  long long base, per_m;
};

struct Tensor {
  const char* name;
  const char* dtype_name;
  int dtype_code, dtype_bits, rank;
  Linear shape[4];
};

struct TensorMap {
  int item_bytes, rank, swizzle_bytes, promotion_bytes;
  bool rounds_to_tf32, im2col;
  Linear extents[4], strides[3];
  unsigned box[4], steps[4];
  int corners[4];
};

enum ParameterKind { kPointer, kTensorMap, kRowCount };

struct Parameter {
  ParameterKind kind;
  int tensor;
  long long offset;
  TensorMap map;
};

struct Launch {
  int kernel;
  long long blocks, m_unit, blocks_per_unit;
  unsigned threads, shared_bytes, cluster;
  bool overlaps;
  int parameter_count;
  const Parameter* parameters;
};

// The launches that serve every m up to max_m.
struct Bucket {
  long long max_m;
  int launch_count;
  const Launch* launches;
};

struct Program {
  int tensor_count;  // The inputs and the output. The workspace follows them.
  const Tensor* tensors;
  long long workspace_bytes, min_m;
  int bucket_count;
  const Bucket* buckets;
  int kernel_count;
  const char* const* kernel_names;
  const void* image;             // A cubin, or null where nvcc has linked the kernels in.
  const void* const* functions;  // Those linked kernels.
};

extern const Program kProgram;

}  // namespace warptune

#endif  // WARPTUNE_PROGRAM_H_
