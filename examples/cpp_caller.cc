// Call a standalone int8 matmul from C++, with apache-tvm-ffi and nothing else.
//
//   warptune tune matmul --m 1..512 --n 1024 --k 1024 --dtype int8 --out bundle
//   warptune standalone bundle --out build
//   examples/run_callers.sh builds and runs this file: with nvcc for a GPU kernel, with g++ for a CPU one.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#ifdef __NVCC__
#include <cuda_runtime.h>
constexpr DLDevice kDevice{kDLCUDA, 0};
static void* Allocate(size_t bytes) {
  void* data = nullptr;
  if (cudaMalloc(&data, bytes) != cudaSuccess) std::abort();
  return data;
}
static void Copy(void* to, const void* from, size_t bytes) {
  if (cudaMemcpy(to, from, bytes, cudaMemcpyDefault) != cudaSuccess) std::abort();
}
#else
constexpr DLDevice kDevice{kDLCPU, 0};
static void* Allocate(size_t bytes) { return std::malloc(bytes); }
static void Copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s KERNEL_SO WORKSPACE_BYTES (as kernel.json gives it)\n", argv[0]);
    return 2;
  }
  tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(argv[1]);
  tvm::ffi::Function run = library->GetFunction("run").value();

  const int64_t m = 260, n = 1024, k = 1024;
  std::vector<int8_t> a(m * k), b(n * k);
  for (int8_t& value : a) value = static_cast<int8_t>(std::rand());
  for (int8_t& value : b) value = static_cast<int8_t>(std::rand());

  int64_t a_shape[] = {m, k}, b_shape[] = {n, k}, out_shape[] = {m, n}, bytes[] = {std::atoll(argv[2])};
  int64_t operand_strides[] = {k, 1}, out_strides[] = {n, 1}, unit_stride[] = {1};
  DLTensor a_tensor{Allocate(m * k), kDevice, 2, {kDLInt, 8, 1}, a_shape, operand_strides, 0};
  DLTensor b_tensor{Allocate(n * k), kDevice, 2, {kDLInt, 8, 1}, b_shape, operand_strides, 0};
  DLTensor out_tensor{Allocate(m * n * 4), kDevice, 2, {kDLInt, 32, 1}, out_shape, out_strides, 0};
  DLTensor workspace{Allocate(bytes[0]), kDevice, 1, {kDLUInt, 8, 1}, bytes, unit_stride, 0};
  Copy(a_tensor.data, a.data(), a.size());
  Copy(b_tensor.data, b.data(), b.size());

  // Runs on the default stream. For another: TVMFFIEnvSetStream(kDLCUDA, 0, stream, nullptr).
  run(&a_tensor, &b_tensor, &out_tensor, &workspace);

  std::vector<int32_t> out(m * n);
  Copy(out.data(), out_tensor.data, out.size() * 4);
  int64_t wrong = 0;
  for (int64_t i = 0; i < m * n; i++) {
    int32_t sum = 0;
    for (int64_t j = 0; j < k; j++) sum += a[i / n * k + j] * b[i % n * k + j];
    wrong += sum != out[i];
  }
  std::printf("260x1024x1024 from C++: %s\n", wrong ? "WRONG" : "exact");
  return wrong != 0;
}
