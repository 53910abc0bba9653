// Checks on the contents of index vectors. Every other kernel trusts what passed them.
#pragma once

#include <list>
#include <vector>

#include "core/bags.h"
#include "core/error.h"
#include "kernels/context.h"

namespace tsg {

// Collects checks and then runs them together, so that CUDA waits once for all of them.
class Checks {
 public:
  explicit Checks(const Context& context) : context_(&context) {}

  // Every value lies in [0, limit). `limit_name` says what the limit counts. `copy`, if present,
  // is filled in the same pass.
  void in_range(Name name, Indices values, int64_t limit, const char* limit_name,
                Indices copy = {});

  // The same, but a value may also be kAbsentId or kSkippedId.
  void in_range_or_hole(Name name, Indices values, int64_t limit, const char* limit_name,
                        Indices copy);

  // In range, and no value is below the one before it.
  void sorted_in_range(Name name, Indices values, int64_t limit, const char* limit_name);

  // The values start at 0, never decrease and stay within `total`. With `include_last_offset`
  // they end there.
  void offsets(Name name, Indices values, int64_t total, const char* total_name,
               bool include_last_offset);

  // A copy that lives as long as this.
  Bags& keep(const Bags& bags) { return bags_.emplace_back(bags); }

  // Keeps `bags`, and checks its offsets, if it has any. If run() finds that the bags all have one
  // size, the copy gets that size in place of its offsets, which the kernels then need not read.
  const Bags& bag_offsets(Name name, const Bags& bags, bool include_last_offset);

  // A question, not a demand: run() sets `answer` to whether the values strictly increase.
  void ask_if_increasing(Indices values, bool* answer);

  // Throws for the first check that fails, naming the position and the value.
  void run();

  enum class Kind : uint8_t { kRange, kSorted, kOffsets, kOffsetsWithLast, kIncreasing };

 private:
  struct Check {
    Kind kind;
    Name name;
    Indices values;
    int64_t limit;
    const char* limit_name;
    bool* answer = nullptr;
    Bags* may_be_even = nullptr;
    Indices copy = {};
    int64_t lowest = 0;
  };

  [[noreturn]] void explain(const Check& check, int64_t position) const;

  const Context* context_;
  std::vector<Check> pending_;
  std::list<Bags> bags_;
};

// One element, read from the device.
int64_t read_index(const Context& context, Indices values, int64_t position);

// One more than the last of the sorted ids, read from the device.
inline int64_t count_segments(const Context& context, Indices sorted_ids) {
  return sorted_ids.size == 0 ? 0 : read_index(context, sorted_ids, sorted_ids.size - 1) + 1;
}

}  // namespace tsg
