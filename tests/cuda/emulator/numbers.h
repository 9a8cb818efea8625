// Number formats, by the names that PTX gives them.
#pragma once
#include "machine.h"

struct Format {
  int bits, mantissa = 0, bias = 0;
  bool is_signed = true;
};

inline Format FormatOf(const std::string& name) {
  static const std::map<std::string, Format> formats = {
      {"f32", {32, 23, 127}}, {"tf32", {32, 23, 127}}, {"f16", {16, 10, 15}}, {"bf16", {16, 7, 127}},
      {"e4m3", {8, 3, 7}},    {"e5m2", {8, 2, 15}},    {"s8", {8}},           {"u8", {8, 0, 0, false}},
      {"s4", {4}},            {"u4", {4, 0, 0, false}}, {"b1", {1, 0, 0, false}}};
  return formats.at(name);
}

inline double Value(uint32_t word, int place, Format f) {
  uint32_t raw = f.bits == 32 ? word : word >> place * f.bits & ((1u << f.bits) - 1);
  bool negative = f.is_signed && raw >> (f.bits - 1);
  if (!f.mantissa) return int(raw) - (negative << f.bits);
  uint32_t size = raw & ((1u << (f.bits - 1)) - 1), fraction = size & ((1u << f.mantissa) - 1);
  int exponent = size >> f.mantissa;
  double unit = __builtin_bit_cast(double, uint64_t(1023 + std::max(exponent, 1) - f.bias - f.mantissa) << 52);
  double value = (fraction + (exponent ? 1u << f.mantissa : 0)) * unit;
  if (f.bias == 7 ? size == 127 : exponent == 2 * f.bias + 1) value = fraction ? NAN : INFINITY;
  return negative ? -value : value;
}

inline uint32_t Narrow(float x, Format f) {
  uint32_t sign = uint32_t(std::signbit(x)) << (f.bits - 1);
  uint32_t largest = f.bias == 7 ? 126 : (2 * f.bias + 1) << f.mantissa;
  if (std::isnan(x)) return (1u << (f.bits - 1)) - 1;
  if (std::isinf(x)) return sign | largest;
  int exponent = std::max(x ? std::ilogb(x) : -999, 1 - f.bias);
  uint32_t size = ((exponent + f.bias - 1) << f.mantissa) + std::rint(std::ldexp(std::fabs(x), f.mantissa - exponent));
  return sign | std::min(size, largest);
}

// 32 bytes of k.
struct Slice {
  uint32_t words[8];
  float values[64];
  int count;

  Slice(const uint32_t* given, Format f) : count(f.bits == 1 ? 0 : 256 / f.bits) {
    memcpy(words, given, sizeof words);
    int per_word = 32 / f.bits;
    for (int w = 0; count && w < 8; ++w) {
      for (int place = 0; place < per_word; ++place) {
        values[w * per_word + place] = Value(f.bits == 32 ? words[w] & ~0x1fffu : words[w], place, f);
      }
    }
  }

  double Dot(const Slice& other, bool is_xor) const {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += double(values[i]) * other.values[i];
    for (int w = 0; !count && w < 8; ++w) sum += __builtin_popcount(is_xor ? words[w] ^ other.words[w] : words[w] & other.words[w]);
    return sum;
  }
};

inline uint32_t Accumulate(uint32_t total, double sum, Format f) {
  return f.mantissa ? __builtin_bit_cast(uint32_t, float(__builtin_bit_cast(float, total) + sum)) : total + int64_t(sum);
}
