// Checks on the contents of index vectors. Every other kernel trusts what passed them.
#pragma once

#include <list>
#include <vector>

#include "core/bags.h"
#include "device/faults.h"

namespace tsg {

// Collects checks and then runs them together, so that CUDA waits once for all of them.
class Checks {
 public:
  explicit Checks(const Context& context) : context_(&context) {}

  // Every value lies in [0, limit). `limit_name` says what the limit counts.
  void in_range(Name name, Indices values, int64_t limit, const char* limit_name);

  // Like `in_range`, for the ids of bags that `keep` or `bag_offsets` has returned. If the bags'
  // padding id is kSkippedId, an id may also be kSkippedId or kAbsentId. `copy`, if present, is
  // filled in the same pass, and replaces the bags' ids.
  void bag_ids(Name name, Bags& kept, int64_t num_rows, Indices copy = {});

  // Sets the table that later checks belong to, so that a deferred error can name its module.
  void concern(const void* table) { table_ = table; }

  // Every value lies in [0, limit), and no value is below the one before it.
  void sorted_in_range(Name name, Indices values, int64_t limit, const char* limit_name);

  // The values start at 0, never decrease and stay within `total`. With `include_last_offset`
  // they end there.
  void offsets(Name name, Indices values, int64_t total, const char* total_name,
               bool include_last_offset);

  // Returns a copy of `bags` that lives as long as this object.
  Bags& keep(const Bags& bags) { return bags_.emplace_back(bags); }

  // Keeps `bags`, and checks its offsets, if it has any. If run() finds that the bags all have one
  // size, the copy gets that size in place of its offsets, which the kernels then need not read.
  Bags& bag_offsets(Name name, const Bags& bags, bool include_last_offset);

  // Makes run() set `answer` to whether the values strictly increase. This check never throws.
  void ask_if_increasing(Indices values, bool* answer);

  // Throws for the first check that fails, naming the position and the value.
  void run();

  // Starts the checks without waiting for the device. The first failure goes into `fault`, and the
  // kept bags get ids and offsets that are safe to use even after a failure. `ask_if_increasing`
  // gets no answer. Every other pending check must be on kept bags.
  void start(Fault* fault);

  // `start` inside tsg.deferred_errors on a GPU, and otherwise `run`.
  void run_or_defer();

 private:
  struct Check {
    Finding subject;
    Indices values;
    bool* answer = nullptr;
    Bags* bags = nullptr;  // whose ids or offsets the values are
    bool may_be_even = false;
    Indices copy = {};
    int64_t lowest = 0;
  };

  Check& add(Demand demand, Name name, Indices values, int64_t limit, const char* limit_name);
  Scratch<int64_t> search() const;

  const Context* context_;
  const void* table_ = nullptr;
  std::vector<Check> pending_;
  std::list<Bags> bags_;
  std::vector<std::shared_ptr<void>> memory_;
};

// One element, read from the device.
int64_t read_index(const Context& context, Indices values, int64_t position);

// One more than the last of the sorted ids, read from the device.
inline int64_t count_segments(const Context& context, Indices sorted_ids) {
  return sorted_ids.size == 0 ? 0 : read_index(context, sorted_ids, sorted_ids.size - 1) + 1;
}

}  // namespace tsg
