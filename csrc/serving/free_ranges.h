// Hands out ranges of positions, and takes them back.
#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace tsg {

// A best-fit allocator that merges neighbouring gaps, so that a long series of changes leaves
// little space unused. If no gap fits, the end moves up.
class FreeRanges {
 public:
  explicit FreeRanges(int64_t end = 0) : end_(end) {}

  // No position from here on is in use.
  int64_t end() const { return end_; }

  int64_t take(int64_t count) {
    const auto gap = by_size_.lower_bound({count, 0});
    if (count == 0 || gap == by_size_.end()) {
      end_ += count;
      return end_ - count;
    }
    const auto [size, first] = *gap;
    forget(first, size);
    if (size > count) {
      remember(first + count, size - count);
    }
    return first;
  }

  void release(int64_t first, int64_t count) {
    if (count == 0) {
      return;
    }
    if (const auto next = by_first_.find(first + count); next != by_first_.end()) {
      count += next->second;
      forget(next->first, next->second);
    }
    if (const auto after = by_first_.lower_bound(first); after != by_first_.begin()) {
      if (const auto [start, size] = *std::prev(after); start + size == first) {
        first = start;
        count += size;
        forget(start, size);
      }
    }
    if (first + count == end_) {
      end_ = first;
    } else {
      remember(first, count);
    }
  }

 private:
  void remember(int64_t first, int64_t count) {
    by_first_.emplace(first, count);
    by_size_.emplace(count, first);
  }

  void forget(int64_t first, int64_t count) {
    by_first_.erase(first);
    by_size_.erase({count, first});
  }

  int64_t end_;
  std::map<int64_t, int64_t> by_first_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace tsg
