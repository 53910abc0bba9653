// How the kernels that both devices share run on a CPU. cuda/launch.h has the same for a GPU.
#pragma once

#include <atomic>

#include "core/stride.h"
#include "cpu/isa.h"
#include "cpu/tasks.h"

// Marks a short loop whose iterations are independent.
#define TSG_EACH_LANE _Pragma("omp simd")

namespace tsg {

using Stride = Strided<std::integral_constant<int64_t, 1>>;

// The threads that work on one row: a single thread here, and a warp on a GPU. Every member must
// reach each call of sum, reduce and sync.
struct Team {
  static constexpr int kSize = 1;
  static constexpr int lane = 0;

  Stride share(int64_t begin, int64_t end) const { return {begin, end, {}}; }
  bool leads() const { return true; }

  // Makes each member's writes visible to the others.
  void sync() const {}

  template <class T>
  T sum(T value) const {
    return value;
  }

  // A prefix sum over the team. Returns `total` plus the values of all members up to and including
  // this one, and then adds every member's value to `total`.
  template <class T>
  T running_sum(T value, T& total) const {
    return total += value;
  }

  // Sums `term(i)` over [0, count). Unsigned sums wrap around, so the order does not matter.
  template <class Term>
  uint64_t wrapping_sum(int64_t count, const Term& term) const {
    uint64_t total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) {
      total += term(i);
    }
    return total;
  }

  // The sum of `term(i)` over [0, count), in an order that is the same for every width of vector.
  template <class T, class Term>
  T ordered_sum(int64_t count, const Term& term) const {
    constexpr int kLanes = 8;
    T total = 0;
    int64_t i = 0;
    if (count >= kLanes) {
      T lanes[kLanes] = {};
      for (; i + kLanes <= count; i += kLanes) {
        TSG_EACH_LANE
        for (int k = 0; k < kLanes; ++k) {
          lanes[k] += term(i + k);
        }
      }
      total = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
              ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
    }
    for (; i < count; ++i) {
      total += term(i);
    }
    return total;
  }

  // Combines the members' values with an associative and commutative function.
  template <class T, class Combine>
  T reduce(T value, const Combine& /*combine*/) const {
    return value;
  }
};

// Prefetches the first bytes of a block. The hardware prefetcher follows on with the rest.
inline void prefetch(const void* data, uint64_t bytes) {
  for (uint64_t offset = 0; offset < smaller<uint64_t>(bytes, 512); offset += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + offset);
  }
}

// Returns the target's previous value. All these atomics are relaxed, because the end of a kernel
// orders everything.
inline int64_t atomic_add(int64_t* target, int64_t value) {
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
}

inline void atomic_max(int64_t* target, int64_t value) {
  int64_t seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(target, &seen, value, /*weak=*/true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

inline int64_t atomic_read(const int64_t* source) {
  return __atomic_load_n(source, __ATOMIC_RELAXED);
}

inline void atomic_write(int64_t* target, int64_t value) {
  __atomic_store_n(target, value, __ATOMIC_RELAXED);
}

// Compare-and-swap: writes `value` if the target holds `expected`, and returns the previous value.
inline int64_t atomic_replace(int64_t* target, int64_t expected, int64_t value) {
  __atomic_compare_exchange_n(target, &expected, value, /*weak=*/false, __ATOMIC_RELAXED,
                              __ATOMIC_RELAXED);
  return expected;
}

// Calls `body(row, team)` for each row. `work` estimates the elements that all of them touch.
template <class Body>
void for_each_row(const Context& context, int64_t rows, int64_t work, const Body& body) {
  run_ranges(context, rows, rows + work, [&](int64_t begin, int64_t end) {
    vectorized([=]<int>() {
      for (int64_t row = begin; row < end; ++row) {
        body(row, Team{});
      }
    });
  });
}

// Calls `body(i)` for each i in [0, count).
template <class Body>
void for_each(const Context& context, int64_t count, const Body& body) {
  for_each_row(context, count, 0, [=](int64_t i, Team /*team*/) { body(i); });
}

// Like for_each, for items that each run a loop of their own, over `work` elements in all.
template <class Body>
void for_each_item(const Context& context, int64_t count, int64_t work, const Body& body) {
  for_each_row(context, count, work, [=](int64_t i, Team /*team*/) { body(i); });
}

// Calls `body(row, columns)` so that each cell of a matrix is in the `columns` of one call.
template <class Body>
void for_each_cell(const Context& context, int64_t rows, int64_t width, const Body& body) {
  for_each_row(context, width == 0 ? 0 : rows, rows * width,
               [=](int64_t row, Team team) { body(row, team.share(0, width)); });
}

// Finds the first i in [0, count) for which `holds(i)`, and raises `*from_end` to count - i. The
// caller zeroes `*from_end`, so 0 means that nothing was found. The search is skipped if `only_if`
// points to a 0.
template <class Predicate>
void find_first(const Context& context, int64_t count, int64_t* from_end, const Predicate& holds,
                const int64_t* only_if = nullptr) {
  if (only_if != nullptr && *only_if == 0) {
    return;
  }
  run_ranges(context, count, count, [&](int64_t begin, int64_t end) {
    vectorized([=]<int>() {
      int64_t any = 0;  // a loop with no exit vectorises
      for (int64_t i = begin; i < end; ++i) {
        any |= static_cast<int64_t>(holds(i));
      }
      for (int64_t i = begin; any != 0 && i < end; ++i) {
        if (holds(i)) {
          atomic_max(from_end, count - i);
          return;
        }
      }
    });
  });
}

}  // namespace tsg
