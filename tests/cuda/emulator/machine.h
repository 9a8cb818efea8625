// Threads as coroutines, one cluster at a time, scheduled in a seeded random order.
// Asynchronous work spoils its target at once and lands as late as it may, so a missing wait shows.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "device.h"

using Work = std::vector<std::function<void()>>;
constexpr unsigned kSharedBase = 1024;
constexpr size_t kStackBytes = 1 << 20;

struct Groups {
  Work open;
  std::deque<Work> committed;
  void Commit() { committed.push_back(std::move(open)), open.clear(); }
  void Wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (auto& work : committed.front()) work();
    }
  }
};

struct Gate {
  int waiting = 0, opened = 0;
};
struct Barrier {
  int arrivals, pending, phase;
  long bytes;
};
struct Warp {
  Gate gate;
  uint32_t slots[32][8];
};
struct Block {
  std::vector<uint8_t> shared;
  std::map<unsigned, Barrier> barriers;
  std::vector<Warp> warps;
  Gate gate;
  int running;
  Gate named[16];
};
struct Thread {
  ucontext_t context;
  unsigned index, rank;
  bool done = false, waited_for_previous = false;
  int cluster_phase = 0;
  std::function<bool()> ready;
  Groups copies, multiplies, stores;
};

inline struct Machine {
  std::map<uintptr_t, size_t> allocations;
  std::vector<Block> blocks;
  std::vector<char*> stacks;
  Work in_flight;
  Gate cluster;
  ucontext_t scheduler;
  Thread* thread;
  const KernelEntry* kernel;
  void** values;
  bool may_start_early;
  std::string error;
  std::mt19937 random;
} machine;

[[noreturn]] inline void Fault(const std::string& message) { throw message; }
inline Block& ThisBlock() { return machine.blocks[machine.thread->rank]; }
inline Warp& ThisWarp() { return ThisBlock().warps[machine.thread->index / 32]; }
inline unsigned Lane() { return machine.thread->index % 32; }

inline void WaitUntil(std::function<bool()> ready) {
  machine.thread->ready = std::move(ready);
  swapcontext(&machine.thread->context, &machine.scheduler);
}

inline void Arrive(Gate& gate, int expected) {
  if (++gate.waiting == expected) gate.waiting = 0, ++gate.opened;
}
inline void Pass(Gate& gate, int expected) {
  int opened = gate.opened;
  Arrive(gate, expected);
  WaitUntil([&gate, opened] { return gate.opened != opened; });
}

inline uint8_t* Shared(unsigned address, unsigned size, unsigned alignment) {
  unsigned rank = address >> 24, offset = (address & 0xffffff) - kSharedBase;
  if (rank >= machine.blocks.size() || uint64_t{offset} + size > machine.blocks[rank].shared.size()) {
    Fault("shared access out of bounds");
  }
  if (address % alignment) Fault("misaligned shared access");
  if (!machine.blocks[rank].running) Fault("access to the shared memory of a block that has exited");
  return &machine.blocks[rank].shared[offset];
}

inline uint8_t* Global(uint64_t address, unsigned size) {
  auto after = machine.allocations.upper_bound(address);
  if (after == machine.allocations.begin() || address + size > (--after)->first + after->second) {
    Fault("global access out of bounds");
  }
  if (address % size) Fault("misaligned global access");
  return reinterpret_cast<uint8_t*>(address);
}

inline void RequireWait() {
  if (machine.may_start_early && !machine.thread->waited_for_previous) {
    Fault("global access before the wait for the previous kernel");
  }
}

inline Barrier& BarrierAt(unsigned address) {
  Shared(address, 8, 8);
  auto& barriers = machine.blocks[address >> 24].barriers;
  if (!barriers.count(address)) Fault("barrier used before it was initialised");
  return barriers[address];
}

inline void Signal(unsigned address, int arrivals, long bytes) {
  Barrier& barrier = BarrierAt(address);
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending < 0) Fault("too many arrivals at a barrier");
  if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.arrivals;
}

inline void ThreadMain() {
  try {
    machine.kernel->run(machine.values);
    if (!machine.thread->stores.committed.empty()) Fault("exit while TMA may still read shared memory");
  } catch (const std::string& message) {
    machine.error = message;
  }
  machine.thread->done = true;
  --ThisBlock().running;
}

inline void RunCluster(unsigned first_block, unsigned size, unsigned threads, unsigned shared_bytes) {
  machine.blocks.assign(size, Block{std::vector<uint8_t>(shared_bytes, 0xff), {}, std::vector<Warp>(threads / 32), {}, int(threads)});
  machine.cluster = {};
  std::deque<Thread> all(size * threads);
  for (unsigned i = 0; i < all.size(); ++i) {
    if (i == machine.stacks.size()) machine.stacks.push_back(new char[kStackBytes]);
    Thread& thread = all[i];
    thread.index = i % threads, thread.rank = i / threads;
    getcontext(&thread.context);
    thread.context.uc_stack = {machine.stacks[i], 0, kStackBytes};
    thread.context.uc_link = &machine.scheduler;
    makecontext(&thread.context, ThreadMain, 0);
  }
  auto can_run = [](Thread& thread) { return !thread.done && (!thread.ready || thread.ready()); };
  while (machine.error.empty()) {
    // One warp runs as far as it can, so that warps drift apart.
    size_t start = machine.random() % all.size(), found = 0;
    while (found < all.size() && !can_run(all[(start + found) % all.size()])) ++found;
    if (found == all.size()) {
      if (machine.in_flight.empty()) break;
      std::swap(machine.in_flight[machine.random() % machine.in_flight.size()], machine.in_flight.back());
      machine.in_flight.back()();
      machine.in_flight.pop_back();
      continue;
    }
    size_t warp = (start + found) % all.size() / 32 * 32;
    for (bool moved = true; moved && machine.error.empty();) {
      moved = false;
      for (size_t i = warp; i < warp + 32; ++i) {
        if (!can_run(all[i])) continue;
        moved = true, machine.thread = &all[i];
        threadIdx.x = all[i].index, blockIdx.x = first_block + all[i].rank;
        swapcontext(&machine.scheduler, &all[i].context);
      }
    }
  }
  bool stuck = std::any_of(all.begin(), all.end(), [](Thread& thread) { return !thread.done; });
  if (stuck && machine.error.empty()) Fault("deadlock");
}
