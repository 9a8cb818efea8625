/* The sizes of a call, for a workload that has several. Both launchers hold a copy of this file. */
#include <stdint.h>

enum { kMostSizes = 4, kMostAxes = 5 };

typedef long long (*Formula)(const long long* sizes);

/* The axis of an input from which a size is read. A size that `counts` is a factor of m. */
typedef struct {
  const char* name;
  int tensor, axis, counts;
  long long min, max;
} Source;

static inline long long Minimum(long long a, long long b) { return a < b ? a : b; }
static inline long long Maximum(long long a, long long b) { return a < b ? b : a; }

/* Reads the sizes that one tensor gives, and multiplies m by them. Returns one that is out of range, or null. */
static inline const Source* ReadSizes(const Source* sources, int count, int tensor, const int64_t* shape,
                                      long long* sizes, long long* m) {
  for (int i = 0; i < count; ++i) {
    if (sources[i].tensor != tensor) continue;
    sizes[i] = shape[sources[i].axis];
    if (sizes[i] < sources[i].min || sizes[i] > sources[i].max) return &sources[i];
    if (sources[i].counts) *m = Minimum(Maximum(*m, 1) * sizes[i], 1LL << 31);
  }
  return 0;
}
