// Tensor maps and the copies that use them.
#pragma once
#include "machine.h"

struct Map {
  uint8_t* data;
  uint64_t reserved;  // The launcher may clear a bit here.
  uint64_t strides[5];
  uint32_t extents[5];
  uint16_t box[5], steps[5];
  int16_t lower[3], upper[3];
  uint8_t rank, swizzle_bytes, im2col, rounds;
};
static_assert(sizeof(Map) <= 128);

inline unsigned Swizzle(unsigned address, unsigned line_bytes) { return address ^ (address >> 3 & (line_bytes - 16)); }

struct Line {
  long at[5];
};

// The coordinates at which each line of a box starts.
inline std::vector<Line> Lines(const Map& map, Line start, const long* offsets) {
  std::vector<Line> lines;
  if (map.im2col) {
    int images = map.rank - 1;
    for (int axis = 1; axis < images; ++axis) {
      long at = start.at[axis];
      if (at < map.lower[axis - 1] || at >= long(map.extents[axis]) + map.upper[axis - 1]) Fault("im2col starts outside its box");
    }
    for (Line at = start; lines.size() < map.box[1];) {
      lines.push_back({at.at[0], at.at[1] + offsets[0], at.at[2] + offsets[1], at.at[3] + offsets[2], at.at[4]});
      int axis = 1;
      for (; axis < images && (at.at[axis] += map.steps[axis]) >= long(map.extents[axis]) + map.upper[axis - 1]; ++axis) {
        at.at[axis] = map.lower[axis - 1];
      }
      if (axis == images) ++at.at[images];
    }
    return lines;
  }
  for (int d = 0; d < map.box[4]; d += map.steps[4]) {
    for (int c = 0; c < map.box[3]; c += map.steps[3]) {
      for (int b = 0; b < map.box[2]; b += map.steps[2]) {
        for (int a = 0; a < map.box[1]; a += map.steps[1]) {
          lines.push_back({start.at[0], start.at[1] + a, start.at[2] + b, start.at[3] + c, start.at[4] + d});
        }
      }
    }
  }
  return lines;
}

// Calls `move(shared, global or null, size)` for every element.
template <class Move>
long Walk(const Map& map, const std::vector<Line>& lines, unsigned address, Move move) {
  unsigned item = map.strides[0], first = address;
  if (address % 128) Fault("TMA needs shared memory aligned to 128 bytes");
  for (const Line& line : lines) {
    for (int i = 0; i < map.box[0]; ++i, address += item) {
      bool inside = true;
      uint64_t offset = 0;
      for (int axis = 0; axis < map.rank; ++axis) {
        long at = line.at[axis] + (axis ? 0 : i);
        inside &= at >= 0 && at < map.extents[axis], offset += at * map.strides[axis];
      }
      uint8_t* global = inside ? Global(reinterpret_cast<uint64_t>(map.data) + offset, item) : nullptr;
      move(Shared(Swizzle(address, map.swizzle_bytes), item, item), global, item);
    }
  }
  return address - first;
}

inline void TmaLoad(Map map, std::vector<Line> lines, unsigned address, unsigned barrier) {
  Walk(map, lines, address, [](uint8_t* shared, uint8_t*, unsigned size) { memset(shared, 0xff, size); });
  machine.in_flight.push_back([=] {
    long bytes = Walk(map, lines, address, [&](uint8_t* shared, uint8_t* global, unsigned size) {
      global ? memcpy(shared, global, size) : memset(shared, 0, size);
      if (map.rounds) *reinterpret_cast<uint32_t*>(shared) += 0x1000;
    });
    Signal(barrier, 0, -bytes);
  });
}
