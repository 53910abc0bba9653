// How the kernels that both devices share run on a GPU. cpu/launch.h has the contracts.
#pragma once

#include "core/stride.h"
#include "cuda/runtime.h"

#define TSG_EACH_LANE

namespace tsg {

using Stride = Strided<int>;

// The threads that work on one row together: on a GPU, a warp.
struct Team {
  static constexpr unsigned kAllLanes = 0xffffffffU;
  static constexpr int kSize = kWarp;
  int lane;

  TSG_HOST_DEVICE Stride share(int64_t begin, int64_t end) const {
    return {begin + lane, end, kWarp};
  }
  TSG_HOST_DEVICE bool leads() const { return lane == 0; }
  TSG_HOST_DEVICE void sync() const { (void)TSG_ON_DEVICE(__syncwarp()); }

  template <class T>
  TSG_HOST_DEVICE T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  template <class T>
  TSG_HOST_DEVICE T running_sum(T value, T& total) const {
    T own = total + value;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const T other = T(TSG_ON_DEVICE(__shfl_xor_sync(kAllLanes, value, distance)));
      own += (lane & distance) != 0 ? other : 0;
      value += other;
    }
    total += value;
    return own;
  }

  template <class Term>
  TSG_HOST_DEVICE uint64_t wrapping_sum(int64_t count, const Term& term) const {
    unsigned long long own = 0;
    for (const int64_t i : share(0, count)) {
      own += term(i);
    }
    return sum(own);
  }

  template <class T, class Term>
  TSG_HOST_DEVICE T ordered_sum(int64_t count, const Term& term) const {
    T own = 0;
    for (const int64_t i : share(0, count)) {
      own += term(i);
    }
    return sum(own);
  }

  template <class T, class Combine>
  TSG_HOST_DEVICE T reduce(T value, const Combine& combine) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value = combine(value, T(TSG_ON_DEVICE(__shfl_xor_sync(kAllLanes, value, distance))));
    }
    return value;
  }
};

// A GPU needs no prefetch, as other warps run while one warp waits for memory.
TSG_HOST_DEVICE inline void prefetch(const void* /*data*/, uint64_t /*bytes*/) {}

TSG_HOST_DEVICE inline int64_t atomic_add([[maybe_unused]] int64_t* target,
                                          [[maybe_unused]] int64_t value) {
  using Word = unsigned long long;
  return static_cast<int64_t>(
      TSG_ON_DEVICE(atomicAdd(reinterpret_cast<Word*>(target), static_cast<Word>(value))));
}

// A GPU loads and stores an aligned word atomically, so a volatile access is enough.
TSG_HOST_DEVICE inline int64_t atomic_read(const int64_t* source) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile int64_t*>(source);
#else
  return __atomic_load_n(source, __ATOMIC_RELAXED);
#endif
}

TSG_HOST_DEVICE inline void atomic_write(int64_t* target, int64_t value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile int64_t*>(target) = value;
#else
  __atomic_store_n(target, value, __ATOMIC_RELAXED);
#endif
}

// Atomics on one word are serialised and plain reads are not, so the atomic is issued only if it
// would change the word.
TSG_HOST_DEVICE inline void atomic_max(int64_t* target, int64_t value) {
  using Word = long long;
  if (atomic_read(target) < value) {
    (void)TSG_ON_DEVICE(atomicMax(reinterpret_cast<Word*>(target), static_cast<Word>(value)));
  }
}

TSG_HOST_DEVICE inline int64_t atomic_replace([[maybe_unused]] int64_t* target,
                                              [[maybe_unused]] int64_t expected,
                                              [[maybe_unused]] int64_t value) {
  using Word = unsigned long long;
  return static_cast<int64_t>(TSG_ON_DEVICE(atomicCAS(
      reinterpret_cast<Word*>(target), static_cast<Word>(expected), static_cast<Word>(value))));
}

// Gives each row 2^lane_bits neighbouring threads, and calls `body(row, lane)` on each.
template <class Body>
struct RowLanes {
  int64_t rows;
  const int64_t* live_rows;
  int lane_bits;
  Body body;

  __device__ void operator()(int64_t thread, int64_t threads) const {
    const int64_t count = live_rows != nullptr ? *live_rows : rows;
    const int lane = static_cast<int>(thread & ((1 << lane_bits) - 1));
    for (int64_t row = thread >> lane_bits; row < count; row += threads >> lane_bits) {
      body(row, lane);
    }
  }
};

template <class Body>
void for_each_lane(const Context& context, int64_t rows, int lane_bits, const Body& body,
                   const int64_t* live_rows = nullptr) {
  launch(context, rows << lane_bits, RowLanes<Body>{rows, live_rows, lane_bits, body});
}

// Returns log2 of the fewest lanes that cover `columns`, up to a warp. Narrow rows share a warp.
inline int lane_bits_for(int64_t columns) {
  return bit_length(static_cast<uint64_t>(smaller<int64_t>(columns, kWarp) - 1));
}

template <class Body>
void for_each_row(const Context& context, int64_t rows, int64_t /*work*/, const Body& body) {
  for_each_lane(context, rows, lane_bits_for(kWarp),
                [=] __device__(int64_t row, int lane) { body(row, Team{lane}); });
}

template <class Body>
void for_each(const Context& context, int64_t count, const Body& body) {
  for_each_lane(context, count, 0, [=] __device__(int64_t i, int /*lane*/) { body(i); });
}

template <class Body>
void for_each_item(const Context& context, int64_t count, int64_t /*work*/, const Body& body) {
  for_each(context, count, body);
}

// `live_rows`, on the device, may lower the number of rows.
template <class Body>
void for_each_cell(const Context& context, int64_t rows, int64_t width, const Body& body,
                   const int64_t* live_rows = nullptr) {
  if (width == 0) {
    return;
  }
  const int bits = lane_bits_for(width);
  for_each_lane(
      context, rows, bits,
      [=] __device__(int64_t row, int lane) { body(row, Stride{lane, width, 1 << bits}); },
      live_rows);
}

template <class Predicate>
void find_first(const Context& context, int64_t count, int64_t* from_end, const Predicate& holds,
                const int64_t* only_if = nullptr) {
  for_each_lane(context, count, 0, [=] __device__(int64_t i, int /*lane*/) {
    if ((only_if == nullptr || *only_if != 0) && holds(i)) {
      atomic_max(from_end, count - i);
    }
  });
}

}  // namespace tsg
