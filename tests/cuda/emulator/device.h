// Lets g++ compile CUDA source. Each `asm` statement becomes a call to `emulate`.
#pragma once
#include <stdint.h>

struct Argument {
  const void* at;
  int size;
};
struct Index {
  unsigned x;
};
struct KernelEntry {
  void (*run)(void**);
  int count, sizes[48];
};

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
const void* decode(const char* text);
void emulate(const void* instruction, const Argument* arguments);
unsigned __cvta_generic_to_shared(void*);
void __syncthreads();
void __syncwarp(unsigned = 0);
}

#ifdef EMULATED_KERNEL
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define erff __builtin_erff
#define erf __builtin_erf
#define exp __builtin_exp
#define fabsf __builtin_fabsf
#define tanh __builtin_tanh
#define sqrt __builtin_sqrt
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
#define rint __builtin_rint
#define fabs __builtin_fabs
#define fmin __builtin_fmin
#define fmax __builtin_fmax
#define fmaxf __builtin_fmaxf
#define __popc __builtin_popcount

template <class To, class From>
To Recast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned x) { return Recast<float>(x); }
inline unsigned __float_as_uint(float x) { return Recast<unsigned>(x); }
inline double __longlong_as_double(long long x) { return Recast<double>(x); }
inline long long __double_as_longlong(double x) { return Recast<long long>(x); }
template <class T>
T min(T a, T b) { return a < b ? a : b; }
template <typename T>
T max(T a, T b) { return a < b ? b : a; }
template <class T>
T atomicAdd(T* at, T x) { return (*at += x) - x; }
inline void atomicMax(unsigned* at, unsigned x) { *at = *at < x ? x : *at; }

template <auto kernel, class... Types>
void Unpack(void** values, void (*)(Types...)) {
  int next = 0;
  struct InOrder {
    InOrder(Types... arguments) { kernel(arguments...); }
  };
  InOrder{*static_cast<Types*>(values[next++])...};
}
template <auto kernel, class... Types>
constexpr KernelEntry Describe(void (*)(Types...)) {
  return {[](void** values) { Unpack<kernel>(values, kernel); }, sizeof...(Types), {sizeof(Types)...}};
}
#endif
