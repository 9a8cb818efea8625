// Generated kernels include no CUDA header, so this one stands alone too.
__device__ __forceinline__ int example_prefetch(long long address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  return 0;
}
