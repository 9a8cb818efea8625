// The reference of attention, which follows support.cu in one module. Its bounds are explained with the NumPy reference.

struct Attention {
  void *q, *k, *v, *mask;
  Expected* expected;
  Int type, additive, causal, batch, heads, key_heads, queries, keys, head_dim;
  double scale, score_error, sum_error;
};

__device__ float Element(const void* data, Int index, Int type) {
  unsigned bits = static_cast<const unsigned short*>(data)[index];
  if (type == kBF16) return __uint_as_float(bits << 16);
  // With a float16's fields in its own places, a float is 2^112 times too small.
  return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

constexpr double kHidden = -1e300;

// What the masks add to a score.
__device__ double BiasOf(const Attention& a, Int sequence, Int query, Int key) {
  if (query >= a.queries || key >= a.keys || (a.causal && key > query)) return kHidden;
  Int at = (sequence * a.queries + query) * a.keys + key;
  if (!a.additive) return !a.mask || static_cast<const unsigned char*>(a.mask)[at] ? 0 : kHidden;
  return fmax(Read(a.mask, at, a.type), kHidden);
}

// A block takes 16 queries of one head through 64 keys at a time. A thread has four scores of one query, and then
// every 16th column of its output.
extern "C" __global__ void __launch_bounds__(256) attend(const __grid_constant__ Attention a) {
  __shared__ float q[16][257], tile[64][65], slack[16][65];
  __shared__ double scores[16][65], weights[16][65];
  Int across = (a.queries + 15) / 16, first = blockIdx.x % across * 16, head = blockIdx.x / across % a.heads;
  Int sequence = blockIdx.x / across / a.heads, key_head = head / (a.heads / a.key_heads);
  int row = threadIdx.x / 16, low = threadIdx.x % 16, depth = a.head_dim;
  Int query = first + row, start = ((sequence * a.queries + query) * a.heads + head) * depth;
  for (int i = low; i < depth; i += 16) q[row][i] = query < a.queries ? Element(a.q, start + i, a.type) : 0;
  auto load = [&](const void* data, Int first_key, int left) {
    __syncthreads();
    for (int i = threadIdx.x; i < 4096; i += 256) {
      Int key = first_key + i / 64, at = ((sequence * a.keys + key) * a.key_heads + key_head) * depth + left + i % 64;
      tile[i / 64][i % 64] = key < a.keys && left + i % 64 < depth ? Element(data, at, a.type) : 0;
    }
    __syncthreads();
  };
  double largest = kHidden, total = 0, sums[16] = {};
  float total_slack = 0, sizes[16] = {}, squares[16] = {}, slacks[16] = {}, unweighted[16] = {};
  for (Int key = 0; key < a.keys && (!a.causal || key < first + 16); key += 64) {
    double dots[4] = {};
    float dot_sizes[4] = {};
    for (int left = 0; left < depth; left += 64) {
      load(a.k, key, left);
      for (int i = 0; i < 64 && left + i < depth; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          // A float holds the product of two 16-bit values exactly.
          float term = q[row][left + i] * tile[low + 16 * j][i];
          dots[j] += term, dot_sizes[j] += fabs(term);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      double bias = BiasOf(a, sequence, query, key + low + 16 * j);
      scores[row][low + 16 * j] = bias == kHidden ? kHidden : dots[j] * a.scale + bias;
      slack[row][low + 16 * j] = bias == kHidden ? 0 : dot_sizes[j] * a.scale * a.score_error + (fabs(bias) + 16) * Power(-22);
    }
    __syncthreads();
    double before = largest;
    for (int i = 0; i < 64; ++i) largest = scores[row][i] > largest ? scores[row][i] : largest;
    for (int i = low; i < 64; i += 16) weights[row][i] = scores[row][i] == kHidden ? -1 : exp(scores[row][i] - largest);
    double decay = exp(before - largest);
    float fade = decay;
    total *= decay, total_slack *= fade;
#pragma unroll
    for (int j = 0; j < 16; ++j) sums[j] *= decay, sizes[j] *= fade, squares[j] *= fade * fade, slacks[j] *= fade;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (64 * part >= depth) break;
      load(a.v, key, 64 * part);
      for (int i = 0; i < 64; ++i) {
        double weight = weights[row][i];
        if (weight < 0) continue;
        float share = weight, error = slack[row][i];
        if (!part) total += weight, total_slack += share * error;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float value = tile[i][low + 16 * j], size = share * fabs(value);
          int at = 4 * part + j;
          sums[at] += weight * value, sizes[at] += size, squares[at] += size * size;
          slacks[at] += size * error, unweighted[at] += fabs(value);
        }
      }
    }
  }
  Task output = {};
  output.out_type = a.type;
  double rounding = Power(-Mantissa(a.type) - 1), least = Power(-Bias(a.type) - Mantissa(a.type));
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    if (query >= a.queries || low + 16 * j >= depth) continue;
    double value = total ? sums[j] / total : 0;
    double error = rounding * fmin(double(sizes[j]), 5 * sqrt(double(squares[j])) + fabs(sums[j])) + least * unweighted[j] +
                   2 * (slacks[j] + fabs(value) * total_slack) + a.sum_error * sizes[j];
    a.expected[start + low + 16 * j] = Stored(output, value, total ? error / total : 0);
  }
}

// The mask of a timed call hides the key after each query's own, so that the diagonal's tiles are masked element by
// element, as with a causal mask, and none is skipped. That of a hard call is the NumPy reference's: see `_hard_mask` there.
__device__ bool IsUnused(const Attention& a, Int sequence, Int key) {
  if (a.causal && key >= a.queries) return true;
  return a.mask && (key >= a.keys - (sequence + 1) % 3 * a.keys / 3 || key % 509 == 5 || (key >= 300 && key < 900));
}

extern "C" __global__ void draw_mask(const __grid_constant__ Attention a, Int hard) {
  EACH(i, a.batch * a.queries * a.keys) {
    Int key = i % a.keys, query = i / a.keys % a.queries, sequence = i / a.keys / a.queries;
    bool varies = key < 40 || key % 1024 >= 1000;
    bool hidden = hard ? IsUnused(a, sequence, key) || (sequence == 1 && query % 7 == 0) || (varies && Mix(i) % 3 == 0) : key == query + 1;
    if (!a.additive) static_cast<unsigned char*>(a.mask)[i] = !hidden;
    else if (hidden) static_cast<unsigned short*>(a.mask)[i] = a.type == kBF16 ? 0xff80 : 0xfc00;
    else if (hard && !varies) static_cast<unsigned short*>(a.mask)[i] = 0;
  }
}

// All ones is a NaN in `Read` and in the kernels. `attend` never uses these keys.
extern "C" __global__ void spoil_unused(const __grid_constant__ Attention a) {
  Int row = a.key_heads * a.head_dim;
  EACH(i, a.batch * a.keys * row) {
    if (IsUnused(a, i / row / a.keys, i / row % a.keys)) {
      static_cast<unsigned short*>(a.k)[i] = static_cast<unsigned short*>(a.v)[i] = 0xffff;
    }
  }
}
