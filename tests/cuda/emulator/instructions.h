// The PTX that the kernels use.
#pragma once
#include <regex.h>

#include "numbers.h"
#include "tma.h"

struct Operands {
  const std::vector<long>& places;  // An argument's number, or the complement of an immediate.
  const Argument* arguments;

  size_t size() const { return places.size(); }
  uint64_t operator[](size_t i) const {
    uint64_t value = places[i] < 0 ? ~places[i] : 0;
    if (places[i] >= 0) memcpy(&value, arguments[places[i]].at, arguments[places[i]].size);
    return value;
  }
  float Float(size_t i) const { return __builtin_bit_cast(float, uint32_t((*this)[i])); }
  void* Place(size_t i) const { return const_cast<void*>(arguments[places[i]].at); }
  void Set(size_t i, uint64_t value) const { memcpy(Place(i), &value, arguments[places[i]].size); }
  void SetFloat(size_t i, float value) const { Set(i, __builtin_bit_cast(uint32_t, value)); }
};
using Action = std::function<void(const Operands&)>;

// Every lane offers some words, and then reads the others'.
template <class Read>
void Exchange(const Operands& o, size_t first, size_t count, Read read) {
  Warp& warp = ThisWarp();
  for (size_t i = 0; i < count; ++i) warp.slots[Lane()][i] = o[first + i];
  Pass(warp.gate, 32);
  read(warp.slots);
  Pass(warp.gate, 32);
}

// The 32 bytes of k that a matrix descriptor names in `row`.
inline Slice Described(uint64_t descriptor, unsigned rank, bool transposed, unsigned row, Format format) {
  unsigned start = rank << 24 | (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  unsigned stride = (descriptor >> 32 & 0x3fff) << 4, line = 256 >> (descriptor >> 62), size = transposed ? 2 : 16;
  // Unswizzled, a core matrix is eight rows of 16 bytes, and the next along k lies `leading` further on.
  unsigned along = descriptor >> 62 ? 16 : leading;
  if (!(descriptor >> 62)) line = 16;
  uint32_t words[8];
  for (unsigned byte = 0; byte < 32; byte += size) {
    unsigned k = byte / 2;
    unsigned at = transposed ? row * 2 / line * leading + k / 8 * stride + k % 8 * line + row * 2 % line
                             : row / 8 * stride + row % 8 * line + byte / 16 * along;
    memcpy(reinterpret_cast<char*>(words) + byte, Shared(Swizzle(start + at, line), size, size), size);
  }
  return Slice(words, format);
}

inline Action Wgmma(int width, Format format) {
  return [=](const Operands& o) {
    size_t count = width / 2;
    std::vector<uint32_t*> sums;
    for (size_t i = 0; i < count; ++i) sums.push_back(static_cast<uint32_t*>(o.Place(i)));
    size_t extra = o.size() == count + (format.bits == 16 ? 9 : 6) ? 3 : 0;  // Four words of A, for a descriptor.
    std::vector<Slice> held;
    if (extra) {
      Exchange(o, count, 4, [&](auto slots) {
        for (int half : {0, 1}) {
          uint32_t words[8];
          for (int w = 0; w < 8; ++w) words[w] = slots[Lane() / 4 * 4 + w % 4][half + w / 4 * 2];
          held.push_back(Slice(words, format));
        }
      });
    }
    uint64_t p = o[count], q = o[count + extra + 1];
    bool add = o[count + extra + 2], flips = format.bits == 16 && !extra, flip_p = flips && o[count + 5], flip_q = format.bits == 16 && o[o.size() - 1];
    unsigned thread = machine.thread->index % 128, rank = machine.thread->rank;
    machine.thread->multiplies.open.push_back([=] {
      unsigned row = thread / 32 * 16 + thread % 32 / 4;
      auto read = [&](int half) { return extra ? held[half] : Described(p, rank, flip_p, row + 8 * half, format); };
      Slice rows[] = {read(0), read(1)};
      for (size_t i = 0; i < count; i += i % 2 ? 3 : 1) {
        Slice column = Described(q, rank, flip_q, i / 4 * 8 + thread % 4 * 2 + i % 2, format);
        for (int half : {0, 1}) {
          uint32_t& sum = *sums[i + 2 * half];
          sum = Accumulate(add ? sum : 0, rows[half].Dot(column, false), format);
        }
      }
    });
  };
}

inline Action Mma(Format format, bool is_xor) {
  return [=](const Operands& o) {
    Exchange(o, 4, 6, [&](auto slots) {
      for (int i = 0; i < 4; ++i) {
        uint32_t p[8], q[8];
        for (int w = 0; w < 8; ++w) {
          p[w] = slots[Lane() / 4 * 4 + w % 4][i / 2 + w / 4 * 2];
          q[w] = slots[(Lane() % 4 * 2 + i % 2) * 4 + w % 4][4 + w / 4];
        }
        o.Set(i, Accumulate(o[10 + i], Slice(p, format).Dot(Slice(q, format), is_xor), format));
      }
    });
  };
}

// Turing's: 16 bytes of k, for one or two eights of rows.
inline Action ShortMma(Format format, int eights, bool is_xor) {
  return [=](const Operands& o) {
    int sums = 2 * eights;
    Exchange(o, sums, eights + 1, [&](auto slots) {
      for (int i = 0; i < sums; ++i) {
        uint32_t p[8] = {}, q[8] = {};
        for (int w = 0; w < 4; ++w) {
          p[w] = slots[Lane() / 4 * 4 + w][i / 2];
          q[w] = slots[(Lane() % 4 * 2 + i % 2) * 4 + w][eights];
        }
        o.Set(i, Accumulate(o[sums + eights + 1 + i], Slice(p, format).Dot(Slice(q, format), is_xor), format));
      }
    });
  };
}

inline Action MoveMatrices(bool loads, bool transposed) {
  return [=](const Operands& o) {
    Exchange(o, loads ? o.size() - 1 : 0, 1, [&](auto slots) {
      for (size_t matrix = 0; matrix + 1 < o.size(); ++matrix) {
        uint32_t word = 0;
        for (int half : {0, 1}) {
          unsigned row = Lane() / 4, column = Lane() % 4 * 2 + half;
          if (transposed) std::swap(row, column);
          uint16_t* element = reinterpret_cast<uint16_t*>(Shared(slots[8 * matrix + row][0], 16, 16)) + column;
          if (loads) word |= *element << 16 * half;
          else *element = o[1 + matrix] >> 16 * half;
        }
        if (loads) o.Set(matrix, word);
      }
    });
  };
}

inline Action Access(bool loads, bool global, unsigned item) {
  return [=](const Operands& o) {
    unsigned count = o.size() - 1, size = item * count;
    uint64_t address = o[loads ? count : 0];
    if (global) RequireWait();
    uint8_t* at = global ? Global(address, size) : Shared(address, size, size);
    for (unsigned i = 0; i < count; ++i) {
      uint64_t value = loads ? 0 : o[1 + i];
      if (loads) memcpy(&value, at + i * item, item), o.Set(i, value);
      else memcpy(at + i * item, &value, item);
    }
  };
}

inline void CopyAsync(const Operands& o) {
  unsigned size = o[2];
  RequireWait();
  uint8_t *target = Shared(o[0], size, size), *source = o.size() == 3 || o[3] ? Global(o[1], size) : nullptr;
  memset(target, 0xff, size);
  machine.thread->copies.open.push_back([=] { source ? memcpy(target, source, size) : memset(target, 0, size); });
}

// The copies land in order of issue, as an arrival vouches for all of a thread's earlier ones.
inline void ArriveAfterCopies(const Operands& o) {
  Groups& copies = machine.thread->copies;
  copies.open.push_back([barrier = o[0]] { Signal(barrier, 1, 0); });
  copies.Commit();
  machine.in_flight.push_back([&copies] { copies.Wait(std::max<size_t>(copies.committed.size(), 1) - 1); });
}

inline Action Tma(bool loads, bool multicast) {
  return [=](const Operands& o) {
    RequireWait();
    Map map = *reinterpret_cast<const Map*>(o[loads]);
    size_t next = loads + 1;
    Line start{};
    for (int axis = 0; axis < map.rank; ++axis) start.at[axis] = int32_t(o[next++]);
    unsigned other = o[next++];
    long offsets[3] = {}, windows = map.im2col ? map.rank - 2 : 0;
    if (next + windows + multicast != o.size()) Fault("the copy does not match its tensor map");
    for (int axis = 0; axis < windows; ++axis) offsets[axis] = o[next + axis];
    auto lines = Lines(map, start, offsets);
    if (!loads) {
      auto store = [](uint8_t* shared, uint8_t* global, unsigned size) { global && memcpy(global, shared, size); };
      return machine.thread->stores.open.push_back([=] { Walk(map, lines, other, store); });
    }
    unsigned receivers = multicast ? o[o.size() - 1] : 1 << machine.thread->rank;
    for (unsigned rank = 0; rank < 16; ++rank) {
      if (receivers >> rank & 1) TmaLoad(map, lines, rank << 24 | (o[0] & 0xffffff), rank << 24 | (other & 0xffffff));
    }
  };
}

inline uint8_t* GlobalRun(uint64_t address, unsigned size) { return Global(address + size - 16, 16), Global(address, 16); }

inline void BulkLoad(const Operands& o) {
  RequireWait();
  unsigned size = o[2], barrier = o[3];
  if (!size || size % 16) Fault("a bulk copy takes a whole number of 16 bytes");
  uint8_t *target = Shared(o[0], size, 16), *source = GlobalRun(o[1], size);
  memset(target, 0xff, size);
  machine.in_flight.push_back([=] { memcpy(target, source, size), Signal(barrier, 0, -long(size)); });
}

inline void Permute(const Operands& o) {
  uint64_t bytes = o[1] | o[2] << 32, word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (o[3] >> 4 * i & 7) & 255) << 8 * i;
  o.Set(0, word);
}

inline void Logic(const Operands& o) {
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) {
    if (o[4] >> i & 1) word |= (i & 4 ? o[1] : ~o[1]) & (i & 2 ? o[2] : ~o[2]) & (i & 1 ? o[3] : ~o[3]);
  }
  o.Set(0, word);
}

template <class Compute>
Action Pairwise(Format f, Compute compute) {
  return [=](const Operands& o) {
    auto half = [&](int at) { return Narrow(compute([&](int i) { return Value(o[i], at, f); }), f); };
    o.Set(0, half(0) | half(1) << 16);
  };
}

inline void StoreAsync(const Operands& o) {
  if (machine.blocks.size() == 1) Fault("st.async is an illegal instruction in a block that has no cluster");
  unsigned address = o[0], barrier = o[o.size() - 1], size = 4 * (o.size() - 2);
  std::vector<uint32_t> words;
  for (size_t i = 1; i + 1 < o.size(); ++i) words.push_back(o[i]);
  memset(Shared(address, size, size), 0xff, size);
  machine.in_flight.push_back([=] { memcpy(Shared(address, size, size), words.data(), size), Signal(barrier, 0, -long(size)); });
}

inline void Ballot(const Operands& o) {
  Exchange(o, 1, 1, [&](auto slots) {
    uint32_t bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= uint32_t(slots[lane][0] != 0) << lane;
    o.Set(0, bits);
  });
}

inline Action Compile(const std::string& name) {
  using O = const Operands&;
  std::string m[3];
  auto is = [&](const char* pattern) {
    regex_t compiled;
    regmatch_t groups[3];
    regcomp(&compiled, (std::string("^") + pattern).c_str(), REG_EXTENDED);
    bool found = !regexec(&compiled, name.c_str(), 3, groups, 0);
    for (int i = 1; found && i < 3 && groups[i].rm_so >= 0; ++i) m[i] = name.substr(groups[i].rm_so, groups[i].rm_eo - groups[i].rm_so);
    return regfree(&compiled), found;
  };
  auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (is(R"((ld|st)\.(global|shared)\.)")) return Access(m[1] == "ld", m[2] == "global", has(".u8") ? 1 : has(".u16") ? 2 : 4);
  if (is(R"(wgmma\.mma_async.*m64n([0-9]+)k[0-9]+\.\w+\.(\w+))")) return Wgmma(stoi(m[1]), FormatOf(m[2]));
  if (is(R"(mma\..*m8n8k.*col\.\w+\.(\w+))")) return ShortMma(FormatOf(m[1]), 1, has("xor"));
  if (is(R"(mma\..*m16n8k8\.row\.col\.f32\.f16)")) return ShortMma(FormatOf("f16"), 2, false);
  if (is(R"(mma\..*col\.\w+\.(\w+))")) return Mma(FormatOf(m[1]), has("xor"));
  if (is("(ld|st)matrix")) return MoveMatrices(m[1] == "ld", has("trans"));
  if (is("wgmma.commit")) return [](O) { machine.thread->multiplies.Commit(); };
  if (is("wgmma.wait")) return [](O o) { machine.thread->multiplies.Wait(o[0]), __syncwarp(); };
  if (is("cp.async.bulk.tensor")) return Tma(has("complete_tx"), has("multicast"));
  if (is("cp.async.bulk.shared")) return BulkLoad;
  if (is("cp.async.bulk.prefetch.tensor")) {
    return [](O o) {
      if (o.size() != 1u + reinterpret_cast<const Map*>(o[0])->rank) Fault("the prefetch does not match its tensor map");
    };
  }
  if (is("cp.async.bulk.prefetch")) return [](O o) { GlobalRun(o[0], o[1]); };
  if (is("prmt")) return Permute;
  if (is("lop3")) return Logic;
  if (is(R"(fma\.rn\.(\w+)x2)")) return Pairwise(FormatOf(m[1]), [](auto x) { return x(1) * x(2) + x(3); });
  if (is(R"(max\.(\w+)x2)")) return Pairwise(FormatOf(m[1]), [](auto x) { return std::fmax(x(1), x(2)); });
  if (is("cp.async.bulk.commit")) return [](O) { machine.thread->stores.Commit(); };
  if (is("cp.async.bulk.wait")) return [](O o) { machine.thread->stores.Wait(o[0]); };
  if (is("cp.async.commit")) return [](O) { machine.thread->copies.Commit(); };
  if (is("cp.async.wait_group")) return [](O o) { machine.thread->copies.Wait(o[0]); };
  if (is("cp.async.wait_all")) return [](O) { machine.thread->copies.Commit(), machine.thread->copies.Wait(0); };
  if (is("cp.async.c[ag]")) return CopyAsync;
  if (is("cp.async.mbarrier.arrive.noinc")) return ArriveAfterCopies;
  if (is("st.async")) return StoreAsync;
  if (is("mbarrier.init")) return [](O o) { Shared(o[0], 8, 8), ThisBlock().barriers[o[0]] = {int(o[1]), int(o[1]), 0, 0}; };
  if (is("mbarrier.arrive.shared::cluster")) {
    return [](O o) { machine.in_flight.push_back([barrier = o[0]] { Signal(barrier, 1, 0); }); };
  }
  if (is("mbarrier.arrive")) return [](O o) { Signal(o[0], 1, o.size() > 1 ? o[1] : 0); };
  if (is("mbarrier.try_wait")) {
    return [](O o) { WaitUntil([&barrier = BarrierAt(o[0]), parity = int(o[1])] { return barrier.phase != parity; }); };
  }
  if (is("barrier.cluster.arrive")) {
    return [](O) { Arrive(machine.cluster, machine.blocks.size() * ThisBlock().warps.size() * 32); };
  }
  if (is("barrier.cluster.wait")) {
    return [](O) { WaitUntil([phase = ++machine.thread->cluster_phase] { return machine.cluster.opened >= phase; }); };
  }
  if (is("bar.sync")) return [](O o) { Pass(ThisBlock().named[o[0]], o[1]); };
  if (is("bar.arrive")) return [](O o) { Arrive(ThisBlock().named[o[0]], o[1]); };
  if (is("vote.sync.ballot")) return Ballot;
  if (is("red.shared.or")) return [](O o) { *reinterpret_cast<uint32_t*>(Shared(o[0], 4, 4)) |= o[1]; };
  if (is("elect")) return [](O o) { static_cast<uint32_t*>(const_cast<void*>(o.arguments[1].at))[0] = Lane() == 0; };
  if (is("mapa")) return [](O o) { o.Set(0, o[2] << 24 | (o[1] & 0xffffff)); };
  if (is("shfl")) {
    return [flip = has("bfly")](O o) { Exchange(o, 1, 1, [&](auto s) { o.Set(0, s[(flip ? Lane() ^ o[2] : o[2]) % 32][0]); }); };
  }
  if (is("redux.sync.(add|max).u32")) {
    return [adds = m[1] == "add"](O o) {
      Exchange(o, 1, 1, [&](auto slots) {
        uint32_t all = 0;
        for (int lane = 0; lane < 32; ++lane) all = adds ? all + slots[lane][0] : std::max<uint32_t>(all, slots[lane][0]);
        o.Set(0, all);
      });
    };
  }
  if (is("griddepcontrol.wait")) return [](O) { machine.thread->waited_for_previous = true; };
  if (is("prefetch.global")) return [](O o) { RequireWait(), Global(o[0], 1); };
  if (is("(griddepcontrol|prefetch|fence|wgmma.fence|setmaxnreg)")) return [](O) {};
  if (is("cvt.rn.f16x2.e4m3x2")) {
    return [from = FormatOf("e4m3"), to = FormatOf("f16")](O o) {
      o.Set(0, Narrow(Value(o[1], 0, from), to) | Narrow(Value(o[1], 1, from), to) << 16);
    };
  }
  if (is(R"(cvt\.rn.*\.(\w+)x2\.f32)")) {
    return [f = FormatOf(m[1])](O o) { o.Set(0, Narrow(o.Float(1), f) << f.bits | Narrow(o.Float(2), f)); };
  }
  if (is(R"(cvt\.pack\.sat\.s([0-9]))")) {
    return [bits = stoi(m[1])](O o) {
      auto clamped = [&](int x) { return std::clamp(x, -(1 << (bits - 1)), (1 << (bits - 1)) - 1) & ((1 << bits) - 1); };
      o.Set(0, o[3] << 2 * bits | clamped(o[1]) << bits | clamped(o[2]));
    };
  }
  if (is("cvt.rn.f16.f32")) return [f = FormatOf("f16")](O o) { o.Set(0, Narrow(o.Float(1), f)); };
  if (is("cvt.f32.f16")) return [f = FormatOf("f16")](O o) { o.SetFloat(0, Value(o[1], 0, f)); };
  if (is("cvt.rna.tf32")) return [](O o) { o.Set(0, (o[1] + 0x1000) & ~0x1fffu); };
  if (is("cvt.rni.s32")) return [](O o) { o.Set(0, int(std::fmax(-0x1p31, std::fmin(0x1p31 - 1, std::rint(o.Float(1)))))); };
  if (is("add.s64")) return [](O o) { o.Set(0, o[1] + o[2]); };
  if (is("max.NaN")) return [](O o) { o.SetFloat(0, o.Float(1) < o.Float(2) ? o.Float(2) : o.Float(1)); };
  if (is("min.NaN")) return [](O o) { o.SetFloat(0, o.Float(1) > o.Float(2) ? o.Float(2) : o.Float(1)); };
  if (is("fma.rn.f32")) return [](O o) { o.SetFloat(0, std::fmaf(o.Float(1), o.Float(2), o.Float(3))); };
  if (is("div.rn.f32")) return [](O o) { o.SetFloat(0, o.Float(1) / o.Float(2)); };
  if (is("ex2")) return [](O o) { o.SetFloat(0, std::exp2(o.Float(1))); };
  if (is("rcp")) return [](O o) { o.SetFloat(0, 1 / o.Float(1)); };
  if (is("mov.u64")) return [now = 0ull](O o) mutable { o.Set(0, now += 50000); };
  Fault("not emulated: " + name);
}

// The text is "guard name operand...": guard and operands are numbers as in `Operands::places`.
struct Instruction {
  long guard;
  std::vector<long> places;
  Action action;
};
