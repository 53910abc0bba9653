// What the fuzz targets share.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "device/context.h"

namespace tsg::fuzz {

using Numbers = std::vector<int64_t>;
using Floats = std::vector<float>;

struct PlainContext final : Context {
  std::shared_ptr<void> obtain(int64_t count, int64_t element_bytes) const override {
    return std::shared_ptr<char[]>(new char[count * element_bytes]);
  }
  int64_t num_threads() const override { return 1; }
  void run_workers(int64_t /*count*/, const std::function<void(int64_t)>& worker) const override {
    worker(0);
  }
  void* stream() const override { return nullptr; }
};

inline const PlainContext kContext;

inline void expect(bool condition) {
  if (!condition) {
    std::abort();
  }
}

// One byte a number: mostly small, sometimes at the edge of a type.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  int64_t below(int limit) { return byte() % limit; }

  int64_t number() {
    constexpr int64_t kEdges[] = {-1,        -8,        INT32_MAX,     INT32_MIN,
                                  INT64_MAX, INT64_MIN, INT64_MAX - 7, 1LL << 32};
    const int value = byte();
    return value < 248 ? value : kEdges[value - 248];
  }

  Indices vector(int64_t count, Numbers& seen) {
    seen.resize(count);
    std::generate(seen.begin(), seen.end(), [&] { return number(); });
    if (below(2) == 0) {
      return {seen.data(), count};
    }
    auto& narrow = narrow_.emplace_back(seen.begin(), seen.end());
    seen.assign(narrow.begin(), narrow.end());
    return {narrow.data(), count};
  }

  std::string rest() { return {std::exchange(next_, end_), end_}; }

 private:
  int byte() { return next_ < end_ ? *next_++ : 0; }

  const uint8_t* next_;
  const uint8_t* end_;
  std::vector<std::vector<int32_t>> narrow_;
};

void fuzz_lines(Input& input);
void fuzz_number(Input& input);
void fuzz_time(Input& input);
void fuzz_encoder(Input& input);

}  // namespace tsg::fuzz
