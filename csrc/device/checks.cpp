#include "device/checks.h"

#include <algorithm>

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

template <class Id>
void find_uneven(const Context& context, const Id* offsets, int64_t count, int64_t bag_size,
                 int64_t* found) {
  find_first(context, count, found,
             [=] TSG_HOST_DEVICE(int64_t i) { return offsets[i] != i * bag_size; });
}

template <class Id, class Copy>
void copy_and_find_outside(const Context& context, const Id* values, int64_t count, int64_t lowest,
                           int64_t limit, Copy* copy, int64_t* found) {
  find_first(context, count, found, [=] TSG_HOST_DEVICE(int64_t i) {
    const int64_t value = values[i];
    copy[i] = static_cast<Copy>(value);
    return uint64_t(value) - uint64_t(lowest) >= uint64_t(limit - lowest);
  });
}

// Raises `*found` to the distance from the first violation to the end of `values`. Evenly spaced
// offsets are in order, so the search for disorder is skipped if `uneven` points to a 0.
template <class Id>
void find_violation(const Context& context, Demand kind, const Id* values, int64_t count,
                    int64_t lowest, int64_t limit, int64_t* found, const int64_t* uneven) {
  if (kind == Demand::kRange) {
    find_first(context, count, found, [=] TSG_HOST_DEVICE(int64_t i) {
      return (values[i] < lowest) | (values[i] >= limit);
    });
    return;
  }
  if (count == 0) {
    return;
  }
  const bool is_offsets = kind == Demand::kOffsets || kind == Demand::kOffsetsWithLast;
  const bool strict = kind == Demand::kIncreasing;
  const int64_t highest = is_offsets ? limit : limit - 1;
  const int64_t highest_first = is_offsets ? 0 : highest;
  const int64_t lowest_last = kind == Demand::kOffsetsWithLast ? limit : 0;
  // The first and last values are checked separately, so that this loop vectorises.
  find_first(
      context, count - 1, found,
      [=] TSG_HOST_DEVICE(int64_t i) {
        const int64_t value = values[i + 1];
        return (value < values[i]) | (value > highest) | (strict & (value == values[i]));
      },
      uneven);
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    if (values[0] < 0 || values[0] > highest_first) {
      atomic_max(found, count);
    } else if (values[count - 1] < lowest_last) {
      atomic_max(found, 1);
    }
  });
}

// `found` has two words for each check. Only the first check that failed records its finding.
void record_violation(const Context& context, const Finding& subject, Indices values,
                      const int64_t* found, int64_t check, Fault* fault) {
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    bool is_first = found[2 * check] != 0;
    for (int64_t earlier = 0; is_first && earlier < check; ++earlier) {
      is_first = found[2 * earlier] == 0;
    }
    if (is_first && atomic_add(&fault->claims, 1) == 0) {
      Finding& finding = fault->first = subject;
      finding.position = values.size - found[2 * check];
      finding.value = values[finding.position];
      finding.previous = finding.position > 0 ? values[finding.position - 1] : 0;
    }
  });
}

// If the check has failed, replaces each bad id in `copy` by kAbsentId, which reads no row.
void repair_ids(const Context& context, Indices values, int64_t lowest, int64_t limit, Indices copy,
                const int64_t* violation) {
  for_each(context, values.size, [=] TSG_HOST_DEVICE(int64_t i) {
    if (*violation != 0 && (values[i] < lowest || values[i] >= limit)) {
      copy.set(i, kAbsentId);
    }
  });
}

// Copies the offsets. If their check has failed, the copy puts all the ids into the last bag.
void repair_offsets(const Context& context, const Bags& bags, int32_t* copy,
                    const int64_t* violation) {
  const Indices given = bags.offsets;
  const int64_t num_bags = bags.num_bags;
  const int64_t num_ids = bags.num_ids;
  for_each(context, given.size, [=] TSG_HOST_DEVICE(int64_t i) {
    const int64_t repaired = i == num_bags ? num_ids : 0;
    copy[i] = static_cast<int32_t>(*violation != 0 ? repaired : given[i]);
  });
}

}  // namespace

int64_t read_index(const Context& context, Indices values, int64_t position) {
  return values.typed(
      [&](const auto* typed) -> int64_t { return read_value(context, typed + position); });
}

Checks::Check& Checks::add(Demand demand, Name name, Indices values, int64_t limit,
                           const char* limit_name) {
  return pending_.emplace_back(Check{{table_, demand, name, limit, limit_name}, values});
}

void Checks::in_range(Name name, Indices values, int64_t limit, const char* limit_name) {
  add(Demand::kRange, name, values, limit, limit_name);
}

void Checks::bag_ids(Name name, Bags& kept, int64_t num_rows, Indices copy) {
  Check& check = add(Demand::kRange, name, kept.ids, num_rows, "the table's rows");
  check.bags = &kept;
  check.copy = copy;
  check.lowest = kept.padding_id == kSkippedId ? kSkippedId : 0;
  kept.ids = copy.present() ? copy : kept.ids;
}

void Checks::sorted_in_range(Name name, Indices values, int64_t limit, const char* limit_name) {
  add(Demand::kSorted, name, values, limit, limit_name);
}

void Checks::offsets(Name name, Indices values, int64_t total, const char* total_name,
                     bool include_last_offset) {
  require(values.size > 0 || !include_last_offset, name,
          " is empty, but must hold at least the 0 at position 0");
  require(values.size > 0 || total == 0, name, " is empty, but the number of ", total_name, " is ",
          total);
  add(include_last_offset ? Demand::kOffsetsWithLast : Demand::kOffsets, name, values, total,
      total_name);
}

Bags& Checks::bag_offsets(Name name, const Bags& bags, bool include_last_offset) {
  Bags& kept = keep(bags);
  if (bags.offsets.present()) {
    offsets(name, bags.offsets, bags.num_ids, "ids", include_last_offset);
    pending_.back().bags = &kept;
    if (bags.num_ids > 0 && bags.num_bags > 0 && bags.num_ids % bags.num_bags == 0) {
      kept.bag_size = bags.num_ids / bags.num_bags;
      pending_.back().may_be_even = true;
    }
  }
  return kept;
}

void Checks::ask_if_increasing(Indices values, bool* answer) {
  add(Demand::kIncreasing, "", values, INT64_MAX, "").answer = answer;
}

// Returns two words for each check: its first violation, and its first unevenly spaced offset. Each
// is a distance from the end of the values, or 0 if there is none.
Scratch<int64_t> Checks::search() const {
  auto found = zeroed<int64_t>(*context_, 2 * std::ssize(pending_));
  for_each_job(
      *context_, std::ssize(pending_), [&](int64_t i) { return pending_[i].values.size; },
      [&](int64_t i) {
        const Check& check = pending_[i];
        const int64_t limit = check.subject.limit;
        int64_t* violation = found.get() + 2 * i;
        int64_t* uneven = check.may_be_even ? violation + 1 : nullptr;
        check.values.typed([&](const auto* values) {
          if (check.copy.present()) {
            return check.copy.typed([&]<class Copy>(const Copy* copy) {
              copy_and_find_outside(*context_, values, check.values.size, check.lowest, limit,
                                    const_cast<Copy*>(copy), violation);
            });
          }
          if (uneven != nullptr) {
            find_uneven(*context_, values, check.values.size, check.bags->bag_size, uneven);
          }
          find_violation(*context_, check.subject.demand, values, check.values.size, check.lowest,
                         limit, violation, uneven);
        });
      });
  return found;
}

void Checks::run() {
  if (pending_.empty()) {
    return;
  }
  const auto found = search();
  const auto from_end = download(*context_, Indices(found.get(), 2 * std::ssize(pending_)));
  for (int64_t i = 0; i < std::ssize(pending_); ++i) {
    const Check& check = pending_[i];
    const int64_t violation = from_end[2 * i];
    if (check.answer != nullptr) {
      *check.answer = violation == 0;
    } else if (violation != 0) {
      FaultLog log(*context_, /*may_defer=*/false);
      record_violation(*context_, check.subject, check.values, found.get() + 2 * i, 0,
                       log.record());
      log.raise();
    } else if (check.may_be_even && from_end[2 * i + 1] == 0) {
      check.bags->offsets = {};
    }
  }
  pending_.clear();
}

void Checks::start(Fault* fault) {
  // Ids without any bag fail whatever the offsets are, and cannot be repaired, so they raise at
  // once.
  if (std::ranges::any_of(bags_, [](const Bags& b) { return b.num_bags == 0 && b.num_ids > 0; })) {
    return run();
  }
  std::erase_if(pending_, [](const Check& check) { return check.answer != nullptr; });
  const auto array = [&]<class T>(int64_t count, T /*type*/) {
    return static_cast<T*>(memory_.emplace_back(context_->allocate(count, sizeof(T))).get());
  };
  for (Check& check : pending_) {
    Name& name = check.subject.name;
    name.key = name.key != nullptr ? lasting(name.key) : nullptr;
    check.may_be_even = false;
    if (const int64_t count = check.values.size;
        check.subject.demand == Demand::kRange && !check.copy.present()) {
      check.bags->ids = check.copy = Indices(array(count, int64_t{}), count);
    }
  }
  const auto found = search();
  for_each_part(*context_, std::ssize(pending_), [&](int64_t i) {
    const Check& check = pending_[i];
    const int64_t* violation = found.get() + 2 * i;
    record_violation(*context_, check.subject, check.values, found.get(), i, fault);
    if (check.copy.present()) {
      repair_ids(*context_, check.values, check.lowest, check.subject.limit, check.copy, violation);
    } else {
      int32_t* copy = array(check.values.size, int32_t{});
      repair_offsets(*context_, *check.bags, copy, violation);
      check.bags->offsets = Indices(copy, check.values.size);
    }
  });
  pending_.clear();
}

void Checks::run_or_defer() {
  Fault* status = context_->status();
  status != nullptr ? start(status) : run();
}

}  // namespace tsg
