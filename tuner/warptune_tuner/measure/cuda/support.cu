// Random data, the reference and the comparison. Nothing here is shared with the templates:
// it uses no tensor cores, sums in float64, and converts number formats by their definitions.
typedef long long Int;
typedef unsigned long long Word;

// The order is that of TYPES and STEPS in oracle.py.
enum Type { kF32, kF16, kBF16, kE4M3, kE5M2, kI32, kI8, kU8, kI4, kU4, kI1, kExpected };
enum Step { kScale, kRowScale, kTensorScale, kBias, kResidual, kScaledResidual,
            kRelu, kGelu, kGeluTanh, kSilu, kSigmoid, kBatchNorm, kSwiglu, kGeglu, kClampedSwiglu, kRelu2,
            kGeluGrad, kGeluTanhGrad, kSiluGrad, kSwigluGrad, kGegluGrad,
            kRmsScale };

// What an element should be, and how far off it may be. An int32 output keeps its integer in `value`.
struct Expected {
  float value, bound;
};

#define EACH(i, count) \
  _Pragma("unroll 1") for (Int i = blockIdx.x * 256ll + threadIdx.x; i < (count); i += gridDim.x * 256ll)

__device__ Word Mix(Word x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

__device__ int Bits(Int type) {
  return type == kF32 || type == kI32 ? 32 : type <= kBF16 ? 16 : type <= kU8 ? 8 : type == kI1 ? 1 : 4;
}
__device__ int Mantissa(Int type) {
  return type == kF32 ? 23 : type == kF16 ? 10 : type == kBF16 ? 7 : type == kE4M3 ? 3 : 2;
}
__device__ int Bias(Int type) { return type == kE4M3 ? 7 : type == kF16 || type == kE5M2 ? 15 : 127; }
__device__ double Power(int exponent) { return __longlong_as_double(Int(exponent + 1023) << 52); }

// The exponent of the binade that holds `size`, or that of the subnormals.
__device__ int Binade(double size, Int type) {
  int exponent = int(__double_as_longlong(size) >> 52) - 1023;
  return exponent < 1 - Bias(type) ? 1 - Bias(type) : exponent > 200 ? 200 : exponent;
}

__device__ __noinline__ double Round(double x, Int type) {
  if (type >= kI32) {
    double half = Power(Bits(type) - 1);
    return fmin(fmax(rint(x), -half), half - 1);
  }
  double unit = Power(Binade(fabs(x), type) - Mantissa(type)), y = rint(x / unit) * unit;
  if (type == kE4M3) return fmin(fmax(y, -448.0), 448.0);
  return fabs(y) >= Power(Bias(type) + 1) ? y * Power(1023) : y;
}

__device__ __noinline__ unsigned Encode(double x, Int type) {
  if (type >= kI32) return unsigned(int(x));
  double size = fabs(Round(x, type));
  int exponent = Binade(size, type);
  unsigned steps = unsigned(size * Power(Mantissa(type) - exponent));
  return unsigned(x < 0) << (Bits(type) - 1) | ((unsigned(exponent + Bias(type) - 1) << Mantissa(type)) + steps);
}

__device__ __noinline__ double Read(const void* data, Int index, Int type) {
  if (type == kExpected) return static_cast<const Expected*>(data)[index].value;
  int bits = Bits(type);
  unsigned raw = bits == 32   ? static_cast<const unsigned*>(data)[index]
                 : bits == 16 ? static_cast<const unsigned short*>(data)[index]
                              : static_cast<const unsigned char*>(data)[index * bits >> 3] >> (index * bits & 7) &
                                    ((1u << bits) - 1);
  if (type == kF32 || type == kBF16) return __uint_as_float(raw << (32 - bits));
  if (type == kU8 || type == kU4 || type == kI1) return raw;
  if (type >= kI32) return int(raw << (32 - bits)) >> (32 - bits);
  int mantissa = Mantissa(type), size = raw & ((1u << (bits - 1)) - 1), exponent = size >> mantissa;
  int fraction = size & ((1 << mantissa) - 1);
  double value = (fraction + (exponent ? 1 << mantissa : 0)) * Power((exponent ? exponent : 1) - Bias(type) - mantissa);
  if (type == kE4M3 ? size == 127 : exponent == 31) value = __uint_as_float(fraction ? 0x7fc00000 : 0x7f800000);
  return raw >> (bits - 1) ? -value : value;
}

// Along one axis, of `extent` rows of `inner` items, row r is row (r + shift) % period of a shorter tensor.
struct Repeats {
  Int inner, extent, period, shift;

  __device__ Int Source(Int i, Int source_extent) const {
    if (!period) return i;
    Int row = i / inner;
    return (row / extent * source_extent + (row % extent + shift) % period) * inner + i % inner;
  }
};

// A `density` above 0 draws that share of ones and minus ones. Otherwise integers take their whole range,
// and floats are near normal. Sub-byte rows hold `row_values`, and zeros up to a whole word.
extern "C" __global__ void draw(void* data, Int items, Int type, Int row_values, double mean, double spread,
                                double density, Int seed, Repeats repeats) {
  int bits = Bits(type), per_item = bits < 8 ? 32 / bits : 1;
  Int row_items = (row_values + per_item - 1) / per_item;
  EACH(i, items) {
    unsigned item = 0;
    Int source = repeats.Source(i, repeats.period);
#pragma unroll 1
    for (int j = 0; j < per_item && (bits >= 8 || i % row_items * per_item + j < row_values); ++j) {
      Word random = Mix(Mix(seed) + source * per_item + j);
      double sum = (random & 0xffff) + (random >> 16 & 0xffff) + (random >> 32 & 0xffff) + (random >> 48);
      bool is_signed = type != kU8 && type != kU4 && type != kI1;
      unsigned raw = density > 0    ? Encode((random >> 32) >= density * 4294967296.0 ? 0 : is_signed && random & 1 ? -1 : 1, type)
                     : type == kI32 ? Encode((sum / 65536 - 2) * 1000, type)
                     : type > kI32  ? unsigned(random)
                                    : Encode(mean + spread * (sum / 65536 - 2) * 1.732, type);
      item |= (bits == 32 ? raw : raw & ((1u << bits) - 1)) << j * bits;
    }
    if (bits == 8) static_cast<unsigned char*>(data)[i] = item;
    else if (bits == 16) static_cast<unsigned short*>(data)[i] = item;
    else static_cast<unsigned*>(data)[i] = item;
  }
}

extern "C" __global__ void digest(const unsigned char* data, Int size, Word* total) {
  Word sum = 0;
  EACH(i, size / 4) sum += Mix(Mix(i) + reinterpret_cast<const unsigned*>(data)[i]);
  EACH(i, size % 4) sum += Mix(Mix(~i) + data[size - 1 - i]);
  if (sum) atomicAdd(total, sum);
}

extern "C" __global__ void count_other(const unsigned char* data, Int size, Int byte, Word* total) {
  Word count = 0;
  EACH(i, size) count += data[i] != byte;
  if (count) atomicAdd(total, count);
}

extern "C" __global__ void count_unlike(const unsigned char* data, Int size, const unsigned char* source,
                                        Int source_extent, Repeats repeats, Word* total) {
  Word count = 0;
  EACH(i, size) count += data[i] != source[repeats.Source(i, source_extent)];
  if (count) atomicAdd(total, count);
}

extern "C" __global__ void copy_rows(char* target, Int target_pitch, const char* source, Int source_pitch,
                                     Int size, Int rows) {
  for (Int row = blockIdx.x; row < rows; row += gridDim.x) {
    for (Int i = threadIdx.x; i < size; i += 256) target[row * target_pitch + i] = source[row * source_pitch + i];
  }
}

// Reads a buffer, to push everything else out of L2.
extern "C" __global__ void sweep(const Word* data, Int count, Word* total) {
  Word sum = 0;
  EACH(i, count / 4) sum += data[4 * i];
  if (sum == 1) atomicAdd(total, sum);
}

// The longest time for which this kernel was off the GPU, as it is while another process has its turn.
extern "C" __global__ void watch(Int duration_ns, Word* longest_ns) {
  if (threadIdx.x) return;
  Word first = 0, last = 0, longest = 0;
  do {
    Word now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :  : "memory");
    if (!first) first = last = now;
    longest = now - last > longest ? now - last : longest;
    last = now;
  } while (last - first < Word(duration_ns));
  *longest_ns = longest;
}

// Strides are in elements. A matmul is a convolution of m images of one pixel by a 1x1 filter.
// n counts the output's columns. With a gate, each has two sums, n columns apart.
struct Task {
  const void *a, *b, *out, *operands[32];
  const int* a_rows;                 // If set, which row of `a` each row is.
  const float *a_scales, *b_scales;  // If set, one for each 128 of k: for a row of `a`, and for 128 rows of `b`.
  const float* row_scales;           // If set, each row's sums are multiplied by its scale before the steps.
  Expected* expected;
  Int a_type, b_type, out_type, bias_type, is_xor, is_hidden, a_banded, sums;
  Int m, n, channels, first_band, bands;
  Int size[2], outputs[2], taps[2], stride[2], padding[2], dilation[2];
  Int upsample[2];  // If set, `size` is this many times what is stored.
  struct { Int size, outputs, taps, stride, padding, dilation, a_stride; } depth;  // Zeros without a third axis.
  Int a_strides[5];    // group, image, y, x, channel
  Int b_strides[4];    // group, column, tap, channel
  Int out_strides[4];  // group, image, pixel, column
  Int wide_strides[4];  // The same, before a gate.
  Int out_rows, out_group_stride;  // Of an output whose rows repeat those expected.
  Int columns_per_group, step_count, steps[16];
  double sum_error, activation_error;
};

// A band is 64 rows of one group. `expected` holds `bands` of them, starting at `first_band`.
__device__ Int OutputIndex(const Task& t, const Int* strides, Int group, Int row, Int column) {
  Int pixels = t.outputs[0] * t.outputs[1] * (t.depth.size ? t.depth.outputs : 1);
  return group * strides[0] + row / pixels * strides[1] + row % pixels * strides[2] + column * strides[3];
}

__device__ __noinline__ double InFloat32(double value, double error) {
  return error == 0 && double(float(value)) == value ? 0 : error + (fabs(value) + error) * Power(-24) + Power(-126);
}

struct Bounded {
  double x, error;
};

// One step for one sum. Returns the operands that it has read. An unknown step gives NaN, which nothing matches.
__device__ __noinline__ int Apply(const Task& t, Int step, Bounded& value, const void* const* operand, Int row,
                                  Int channel, Int element) {
  double &x = value.x, &error = value.error;
  error = InFloat32(x, error);
  switch (step) {
    case kScale: case kRowScale: case kTensorScale: {
      double scale = Read(*operand, step == kScale ? channel : step == kRowScale ? row : 0, kF32);
      return x *= scale, error *= fabs(scale), 1;
    }
    case kBias:
      return x += Read(*operand, channel, t.bias_type), 1;
    case kResidual: case kScaledResidual: {
      double term = Read(*operand, element, t.out_type) * (step == kResidual ? 1 : Read(operand[1], 0, kF32));
      return x += term, error += 2 * InFloat32(term, 0), step == kResidual ? 1 : 2;
    }
    case kBatchNorm: {
      double variance = Read(operand[1], channel, t.bias_type) + Read(operand[4], 0, kF32);
      double factor = Read(operand[2], channel, t.bias_type) / sqrt(variance);
      x -= Read(*operand, channel, t.bias_type);
      error = InFloat32(x, error) * fabs(factor) + fabs(x * factor) * Power(-21);
      return x = x * factor + Read(operand[3], channel, t.bias_type), 5;
    }
    case kRmsScale: {
      Int terms = t.channels / 16;
      double variance = Read(operand[1], 0, kF32), size = variance;
#pragma unroll 1
      for (Int i = row * terms; i < (row + 1) * terms; ++i) {
        double term = static_cast<const float*>(*operand)[i];
        variance += term / terms, size += fabs(term) / terms;
      }
      double slack = size / variance * (8 + 2 * sqrt(double(terms))) * Power(-24) + Power(-21);
      return x /= sqrt(variance), error = error / sqrt(variance) + fabs(x) * slack, 2;
    }
    case kGeluGrad: case kGeluTanhGrad: case kSiluGrad: {
      double z = Read(*operand, element, t.out_type);
      double inner = step == kGeluTanhGrad ? 0.7978845608028654 * (z + 0.044715 * z * z * z) : z / 2;
      double rate = step == kGeluTanhGrad ? 1.5957691216057308 * (1 + 0.134145 * z * z) : 1;
      double gate = 0.5 + 0.5 * (step == kGeluGrad ? erf(z * 0.7071067811865476) : tanh(inner));
      double rise = step == kGeluGrad ? exp(-z * z / 2) * 0.3989422804014327 : gate * (1 - gate) * rate;
      double slope = gate + z * rise, slack = (1 + fabs(z) * rate) * t.activation_error;
      return error = error * (fabs(slope) + slack) + fabs(x) * slack, x *= slope, 1;
    }
    case kSwigluGrad: case kGegluGrad: {
      double z = Read(operand[1], element, t.out_type);
      double inner = step == kGegluGrad ? 0.7978845608028654 * (z + 0.044715 * z * z * z) : z / 2;
      double factor = z * (0.5 + 0.5 * tanh(inner)), slack = fabs(z) * t.activation_error;
      return error = error * (fabs(factor) + slack) + fabs(x) * slack, x *= factor, 2;
    }
    case kRelu:
      return error = x + error <= 0 ? 0 : error, x = fmax(x, 0.0), 0;
    case kRelu2:
      error = x + error <= 0 ? 0 : error, x = fmax(x, 0.0);
      return error *= 2 * x + error, x *= x, 0;
    case kGelu: case kGeluTanh: case kSilu: case kSigmoid: {
      double inner = step == kGeluTanh ? 0.7978845608028654 * (x + 0.044715 * x * x * x) : x / 2;
      double gate = 0.5 + 0.5 * (step == kGelu ? erf(x * 0.7071067811865476) : tanh(inner));
      if (step == kSigmoid) return error = error / 4 + t.activation_error, x = gate, 0;
      return error = error * 1.13 + fabs(x) * t.activation_error, x *= gate, 0;
    }
  }
  return x = error = __uint_as_float(0x7fc00000), 0;
}

__device__ __noinline__ Expected Stored(const Task& t, double x, double error) {
  if (x != x) return {float(x), 0};
  if (t.step_count || t.row_scales || t.out_type != kI32) error = InFloat32(x, error);
  double middle = Round(x, t.out_type);
  if (error == 0 || t.out_type >= kI32 || t.is_hidden) {
    // Rounding removes an error unless it might cross a boundary, and then makes it a whole step.
    double bound = error ? fmax(middle - Round(x - error, t.out_type), Round(x + error, t.out_type) - middle) : 0;
    return {t.out_type == kI32 ? __uint_as_float(int(middle)) : float(middle), float(bound)};
  }
  if (t.out_type == kE4M3) x = fmin(fmax(x, -448.0), 448.0);
  double largest = fabs(x) + error, half_unit = Power(Binade(largest, t.out_type) - Mantissa(t.out_type) - 1);
  bool overflows = t.out_type == kF16 && largest >= 65520;
  return {float(x), overflows ? __uint_as_float(0x7f800000) : float((error + half_unit + fabs(x) * Power(-24)) * 1.000001)};
}

__device__ __noinline__ Expected Finish(const Task& t, Bounded first, Bounded second, Int group, Int row, Int column) {
  const void* const* operand = t.operands;
  Int channel = group * t.columns_per_group + column;
  bool paired = t.sums > 1;
  if (const void* scales = t.row_scales) {
    Apply(t, kRowScale, first, &scales, row, 0, 0), Apply(t, kRowScale, second, &scales, row, 0, 0);
    first.error = InFloat32(first.x, first.error), second.error = InFloat32(second.x, second.error);
  }
#pragma unroll 1
  for (int i = 0; i < t.step_count; ++i) {
    Int step = t.steps[i];
    if (step >= kSwiglu && step <= kClampedSwiglu) {
      double slope = step == kClampedSwiglu ? 1.702 : 1;
      if (step == kClampedSwiglu) first.x = fmin(first.x, 7.0), second.x = fmin(fmax(second.x, -7.0), 7.0) + 1;
      first = {first.x * slope, first.error * slope};
      Apply(t, step == kGeglu ? kGeluTanh : kSilu, first, operand, 0, 0, 0);
      first = {first.x / slope, first.error / slope};
      double error = InFloat32(second.x, second.error);
      first = {first.x * second.x, fabs(first.x) * error + (fabs(second.x) + error) * first.error}, paired = false;
      continue;
    }
    Int element = OutputIndex(t, paired ? t.wide_strides : t.out_strides, group, row, column);
    if (paired) Apply(t, step, second, operand, row, channel + t.n, element + t.n * t.wide_strides[3]);
    operand += Apply(t, step, first, operand, row, channel, element);
  }
  return Stored(t, first.x, first.error);
}

extern "C" __global__ void __launch_bounds__(256) expect(const __grid_constant__ Task t) {
  __shared__ double a[16][65], b[16][65];
  __shared__ float slack[16][65], size[16][65];
  Int width = 64 / t.sums, across = (t.n + width - 1) / width, per_group = (t.m + 63) / 64, band = blockIdx.x / across;
  Int group = (t.first_band + band) / per_group, top = (t.first_band + band) % per_group * 64;
  Int left = blockIdx.x % across * width, k = t.taps[0] * t.taps[1] * (t.depth.size ? t.depth.taps : 1) * t.channels;
  int low = threadIdx.x % 16, high = threadIdx.x / 16;
  Int origin[4], z[4], y[4], x[4], scale_row[4], blocks = (k + 127) / 128;
  for (int i = 0; i < 4; ++i) {
    Int row = top + high + 16 * i, line = row / t.outputs[1];
    Int image = t.a_banded ? band * 64 + high + 16 * i : t.a_rows && row < t.m ? t.a_rows[row] : line / t.outputs[0];
    z[i] = t.depth.size ? image % t.depth.outputs * t.depth.stride - t.depth.padding : 0;
    if (t.depth.size) image /= t.depth.outputs;
    scale_row[i] = image * blocks;
    origin[i] = group * t.a_strides[0] + image * t.a_strides[1];
    y[i] = line % t.outputs[0] * t.stride[0] - t.padding[0];
    x[i] = row % t.outputs[1] * t.stride[1] - t.padding[1];
  }
  double sums[4][4] = {};
  float errors[4][4] = {};
  for (Int start = 0; start < k; start += 16) {
    unsigned at = unsigned(start + low), tap = at / unsigned(t.channels), channel = at % unsigned(t.channels);
    unsigned tap_row = tap / unsigned(t.taps[1]);
    Int back = tap_row / unsigned(t.taps[0]) * t.depth.dilation;
    Int down = tap_row % unsigned(t.taps[0]) * t.dilation[0], right = tap % unsigned(t.taps[1]) * t.dilation[1];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int line = high + 16 * i;
      double from_a = 0, from_b = 0, carried = 0;
      bool in_depth = !t.depth.size || Word(z[i] + back) < Word(t.depth.size);
      if (at < k && top + line < t.m && in_depth && Word(y[i] + down) < Word(t.size[0]) && Word(x[i] + right) < Word(t.size[1])) {
        unsigned stored_y = y[i] + down, stored_x = x[i] + right;
        if (t.upsample[0]) stored_y /= unsigned(t.upsample[0]), stored_x /= unsigned(t.upsample[1]);
        Int index = origin[i] + stored_y * t.a_strides[2] + stored_x * t.a_strides[3] + channel * t.a_strides[4];
        index += (z[i] + back) * t.depth.a_stride;
        from_a = Read(t.a, index, t.a_type);
        if (t.a_type == kExpected) carried = static_cast<const Expected*>(t.a)[index].bound;
        if (t.a_scales) from_a *= t.a_scales[scale_row[i] + channel / 128];
        if (t.is_xor) from_a = 1 - 2 * from_a;
      }
      if (at < k && left + (line & (width - 1)) < t.n) {
        Int column = left + (line & (width - 1)) + (line >= width) * t.n;
        Int index = group * t.b_strides[0] + column * t.b_strides[1] + tap * t.b_strides[2] + channel * t.b_strides[3];
        from_b = Read(t.b, index, t.b_type);
        if (t.b_scales) from_b *= t.b_scales[column / 128 * blocks + channel / 128];
        if (t.is_xor) from_b = 1 - 2 * from_b;
      }
      a[low][line] = from_a, b[low][line] = from_b;
      slack[low][line] = float(carried + (fabs(from_a) + carried) * t.sum_error), size[low][line] = float(fabs(from_b));
    }
    __syncthreads();
#pragma unroll 2
    for (int l = 0; l < 16; ++l) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] += a[l][high + i / 4 * 16] * b[l][low + i % 4 * 16];
        errors[i / 4][i % 4] += slack[l][high + i / 4 * 16] * size[l][low + i % 4 * 16];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    Int line = high + i / 4 * 16, column = left + low + i % 4 * 16;
    auto sum = [&](int j) { return Bounded{t.is_xor ? (k - sums[i / 4][j]) / 2 : sums[i / 4][j], errors[i / 4][j]}; };
    if (top + line < t.m && column < t.n && i % 4 * 16 < width) {
      t.expected[(band * 64 + line) * t.n + column] = Finish(t, sum(i % 4), sum((i + 2) % 4), group, top + line, column);
    }
  }
}

// The least power of two that brings `size` within e4m3.
__device__ double Unit(double size) {
  int exponent = Binade(size, kF32) - 8;
  exponent += size > 448 * Power(exponent);
  return Power(exponent < -126 ? -126 : exponent);
}

// Each block of 128 is rounded to e4m3 in its own unit. `out` may be `data`.
extern "C" __global__ void through_fp8(const void* data, Int type, Int rows, Int k, Expected* out) {
  Int blocks = (k + 127) / 128;
  EACH(i, rows * blocks) {
    Int first = i / blocks * k + i % blocks * 128, end = first + 128 < (i / blocks + 1) * k ? first + 128 : (i / blocks + 1) * k;
    auto error = [&](Int at) -> double { return type == kExpected ? static_cast<const Expected*>(data)[at].bound : 0; };
    double least = 0, middle = 0, most = 0;
    for (Int at = first; at < end; ++at) {
      double size = fabs(Read(data, at, type));
      least = fmax(least, size - error(at)), middle = fmax(middle, size), most = fmax(most, size + error(at));
    }
    least = Unit(least), middle = Unit(middle), most = Unit(most);
    for (Int at = first; at < end; ++at) {
      double x = Read(data, at, type), value = Round(x / middle, kE4M3) * middle;
      double below = Round((x - error(at)) / most, kE4M3) * most, above = Round((x + error(at)) / most, kE4M3) * most;
      // An error may change the unit too, which moves only the smallest values.
      out[at] = {float(value), float(fmax(fabs(value - below), fabs(above - value)) + (least != most) * most / 512)};
    }
  }
}

// Rows of `t.a`, which are `t.a_rows` if that is set, as codes of `t.b_type` with a scale for each row.
// Both divisions are in float32, which settles ties. A row that cannot be quantised has a NaN for its scale.
extern "C" __global__ void row_codes(const __grid_constant__ Task t, const float* fixed, Expected* codes, float* scales) {
  __shared__ double found[3][256];
  auto start = [&](Int row) { return (t.a_rows ? t.a_rows[row] : row) * t.channels; };
  auto error = [&](Int at) -> double { return t.a_type == kExpected ? static_cast<const Expected*>(t.a)[at].bound : 0; };
  auto code = [&](double x, float scale) { return Round(float(x) / scale, t.b_type); };
  for (Int row = blockIdx.x; row < t.m; row += gridDim.x) {
    // The row's largest magnitude: at least, as it stands, and at most.
    double largest[3] = {};
    for (Int at = start(row) + threadIdx.x; at < start(row) + t.channels; at += 256) {
      double size = fabs(Read(t.a, at, t.a_type));
      for (int i = 0; i < 3; ++i) largest[i] = fmax(largest[i], size == size ? size + (i - 1) * error(at) : Power(200));
    }
    __syncthreads();
    for (int i = 0; i < 3; ++i) found[i][threadIdx.x] = largest[i];
    __syncthreads();
    float scale[3];
    for (int i = 0; i < 3; ++i) {
#pragma unroll 1
      for (int other = 0; other < 256 && other < t.channels; ++other) largest[i] = fmax(largest[i], found[i][other]);
      scale[i] = fixed ? *fixed : fmaxf(float(largest[i]) / (t.b_type == kE4M3 ? 448.f : 127.f), float(Power(-80)));
    }
    bool sound = largest[1] < Power(128) && (!fixed || (fabs(*fixed) >= Power(-80) && fabs(*fixed) <= Power(80)));
    if (!threadIdx.x) scales[row] = sound ? scale[1] : __uint_as_float(0x7fc00000);
    for (Int i = threadIdx.x; i < t.channels; i += 256) {
      double x = Read(t.a, start(row) + i, t.a_type), slack = error(start(row) + i), middle = code(x, scale[1]), bound = 0;
      // An error may move the scale as well as the code. The bound covers both, in units of the stored scale.
#pragma unroll 1
      for (int corner = 0; corner < 8 && (slack > 0 || scale[0] != scale[2]); ++corner) {
        double other = code(corner & 1 ? x + slack : x - slack, corner & 2 ? scale[2] : scale[0]);
        bound = fmax(bound, fabs(other * (double(corner & 4 ? scale[2] : scale[0]) / scale[1]) - middle));
      }
      codes[row * t.channels + i] = {float(middle), float(bound * 1.000001)};
    }
  }
}

// An expert layer's output. `t.a` has the experts' results, and `t.a_rows` each pair's row of them, or -1.
extern "C" __global__ void weighted_sum(const __grid_constant__ Task t, const float* weights, Int top_k) {
  EACH(i, t.m * t.n) {
    Bounded sum = {0, 0};
    for (Int pair = i / t.n * top_k; pair < (i / t.n + 1) * top_k; ++pair) {
      if (t.a_rows[pair] < 0) continue;
      Expected term = static_cast<const Expected*>(t.a)[t.a_rows[pair] * t.n + i % t.n];
      sum.x += double(weights[pair]) * term.value;
      sum.error += fabs(weights[pair]) * (term.bound + (fabs(term.value) + term.bound) * (top_k + 1) * Power(-24));
    }
    t.expected[i] = Stored(t, sum.x, sum.error);
  }
}

struct Verdict {
  Word wrong, index;
  double got, value, bound;
  double squared_errors, squared_values;
  unsigned worst;
};

__device__ double WarpSum(double x) {
  for (int distance = 16; distance; distance /= 2) {
    union { double whole; unsigned halves[2]; } other = {x};
    for (unsigned& half : other.halves) {
      asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(half) : "r"(half), "r"(distance));
    }
    x += other.whole;
  }
  return x;
}

extern "C" __global__ void compare(const __grid_constant__ Task t, Int sums_squares, Verdict* verdict) {
  Int per_group = (t.m + 63) / 64, across = (t.n + 255) / 256;
  Int lines = t.bands * 64, pieces = (t.out_rows + t.m - 1) / t.m * lines * across;
  float worst = 0;
  double errors = 0, values = 0;
  Word wrong = 0;
  for (Int piece = blockIdx.x * 8ll + threadIdx.x / 32; piece < pieces; piece += gridDim.x * 8ll) {
    Int line = piece / across % lines, band = t.first_band + line / 64, row = band % per_group * 64 + line % 64;
    if (row >= t.m || (row += piece / across / lines * t.m) >= t.out_rows) continue;
    Int left = piece % across * 256, start = band / per_group * t.out_group_stride + OutputIndex(t, t.out_strides, 0, row, 0);
#pragma unroll 1
    for (Int column = left + threadIdx.x % 32; column < t.n && column < left + 256; column += 32) {
      Expected e = t.expected[line * t.n + column];
      Int index = start + column * t.out_strides[3];
      double got = Read(t.out, index, t.out_type);
      double value = t.out_type == kI32 ? double(int(__float_as_uint(e.value))) : double(e.value);
      if (e.bound < 3e38f && fabs(value) < 3e38) errors += (got - value) * (got - value), values += value * value;
      if (got == value || (e.bound > 3e38f && got == got)) continue;
      if (fabs(got - value) <= e.bound) {
        worst = fmaxf(worst, float(fabs(got - value)) / e.bound);
      } else if (!wrong++ && atomicAdd(&verdict->wrong, 1ull) == 0) {
        verdict->index = index, verdict->got = got, verdict->value = value, verdict->bound = e.bound;
      }
    }
  }
  if (sums_squares) {
    // Atomics on one address take turns, and one from each thread would take milliseconds.
    errors = WarpSum(errors), values = WarpSum(values);
    if (threadIdx.x % 32 == 0) atomicAdd(&verdict->squared_errors, errors), atomicAdd(&verdict->squared_values, values);
  }
  if (wrong > 1) atomicAdd(&verdict->wrong, wrong - 1);
  if (__float_as_uint(worst) > verdict->worst) atomicMax(&verdict->worst, __float_as_uint(worst));
}

// The convolution whose input's gradient is wanted. Strides are as a task's `out_strides` and `b_strides`.
struct Forward {
  Int size[2], outputs[2], taps[2], stride[2], padding[2], dilation[2], columns, dy_strides[4], filter_strides[4];
};

// Each element gathers from the outputs whose windows held it. `t.a` is dy, and `t.b` the filter.
extern "C" __global__ void expect_dgrad(const __grid_constant__ Task t, const __grid_constant__ Forward f) {
  Int lines = (t.m + 63) / 64 * 64;
  EACH(i, t.bands * 64 * t.n) {
    Int column = i % t.n, row = i / t.n % lines, group = i / t.n / lines;
    if (row >= t.m) continue;
    Int x = row % f.size[1], y = row / f.size[1] % f.size[0], image = row / f.size[1] / f.size[0];
    Bounded sum = {0, 0};
    for (Int down = 0; down < f.taps[0]; ++down) {
      Int top = y + f.padding[0] - down * f.dilation[0], line = top / f.stride[0];
      if (top < 0 || top % f.stride[0] || line >= f.outputs[0]) continue;
      for (Int across = 0; across < f.taps[1]; ++across) {
        Int left = x + f.padding[1] - across * f.dilation[1], place = left / f.stride[1];
        if (left < 0 || left % f.stride[1] || place >= f.outputs[1]) continue;
        Int a = group * f.dy_strides[0] + image * f.dy_strides[1] + (line * f.outputs[1] + place) * f.dy_strides[2];
        Int b = group * f.filter_strides[0] + (down * f.taps[1] + across) * f.filter_strides[2] + column * f.filter_strides[3];
#pragma unroll 1
        for (Int k = 0; k < f.columns; ++k) {
          double term = Read(t.a, a + k * f.dy_strides[3], t.a_type) * Read(t.b, b + k * f.filter_strides[1], t.b_type);
          sum.x += term, sum.error += fabs(term) * t.sum_error;
        }
      }
    }
    t.expected[i] = Finish(t, sum, sum, group, row, column);
  }
}
