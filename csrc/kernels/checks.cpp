#include "kernels/checks.h"

#include "kernels/device.h"
#include "launch.h"

namespace tsg {
namespace {

using Kind = Checks::Kind;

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

// Even offsets are in order, so that search is skipped if `uneven` points to a 0.
template <class Id>
void find_violation(const Context& context, Kind kind, const Id* values, int64_t count,
                    int64_t lowest, int64_t limit, int64_t* found, const int64_t* uneven) {
  if (kind == Kind::kRange) {
    find_first(context, count, found, [=] TSG_HOST_DEVICE(int64_t i) {
      return (values[i] < lowest) | (values[i] >= limit);
    });
    return;
  }
  if (count == 0) {
    return;
  }
  const bool is_offsets = kind == Kind::kOffsets || kind == Kind::kOffsetsWithLast;
  const bool strict = kind == Kind::kIncreasing;
  const int64_t highest = is_offsets ? limit : limit - 1;
  const int64_t highest_first = is_offsets ? 0 : highest;
  const int64_t lowest_last = kind == Kind::kOffsetsWithLast ? limit : 0;
  // The ends are checked apart, which leaves a loop that vectorises.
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

}  // namespace

int64_t read_index(const Context& context, Indices values, int64_t position) {
  return values.typed(
      [&](const auto* typed) -> int64_t { return read_value(context, typed + position); });
}

void Checks::in_range(Name name, Indices values, int64_t limit, const char* limit_name,
                      Indices copy) {
  pending_.push_back({Kind::kRange, name, values, limit, limit_name, nullptr, nullptr, copy});
}

void Checks::in_range_or_hole(Name name, Indices values, int64_t limit, const char* limit_name,
                              Indices copy) {
  in_range(name, values, limit, limit_name, copy);
  pending_.back().lowest = kSkippedId;
}

void Checks::sorted_in_range(Name name, Indices values, int64_t limit, const char* limit_name) {
  pending_.push_back({Kind::kSorted, name, values, limit, limit_name});
}

void Checks::offsets(Name name, Indices values, int64_t total, const char* total_name,
                     bool include_last_offset) {
  require(values.size > 0 || !include_last_offset, name,
          " is empty, but must hold at least the 0 at position 0");
  require(values.size > 0 || total == 0, name, " is empty, but the number of ", total_name, " is ",
          total);
  const Kind kind = include_last_offset ? Kind::kOffsetsWithLast : Kind::kOffsets;
  pending_.push_back({kind, name, values, total, total_name});
}

const Bags& Checks::bag_offsets(Name name, const Bags& bags, bool include_last_offset) {
  Bags& kept = keep(bags);
  if (bags.offsets.present()) {
    offsets(name, bags.offsets, bags.num_ids, "ids", include_last_offset);
    if (bags.num_ids > 0 && bags.num_bags > 0 && bags.num_ids % bags.num_bags == 0) {
      kept.bag_size = bags.num_ids / bags.num_bags;
      pending_.back().may_be_even = &kept;
    }
  }
  return kept;
}

void Checks::ask_if_increasing(Indices values, bool* answer) {
  pending_.push_back({Kind::kIncreasing, "", values, INT64_MAX, "", answer});
}

void Checks::run() {
  const auto count = static_cast<int64_t>(pending_.size());
  if (count == 0) {
    return;
  }
  // For each check: its first violation, and its first uneven offset, both counted from the end.
  const auto found = zeroed<int64_t>(*context_, 2 * count);
  for_each_job(
      *context_, count, [&](int64_t i) { return pending_[i].values.size; },
      [&](int64_t i) {
        const Check& check = pending_[i];
        int64_t* violation = found.get() + 2 * i;
        int64_t* uneven = check.may_be_even != nullptr ? violation + 1 : nullptr;
        check.values.typed([&](const auto* values) {
          if (check.copy.present()) {
            return check.copy.typed([&]<class Copy>(const Copy* copy) {
              copy_and_find_outside(*context_, values, check.values.size, check.lowest, check.limit,
                                    const_cast<Copy*>(copy), violation);
            });
          }
          if (uneven != nullptr) {
            find_uneven(*context_, values, check.values.size, check.may_be_even->bag_size, uneven);
          }
          find_violation(*context_, check.kind, values, check.values.size, check.lowest,
                         check.limit, violation, uneven);
        });
      });
  const auto from_end = download(*context_, Indices(found.get(), 2 * count));
  for (int64_t i = 0; i < count; ++i) {
    const Check& check = pending_[i];
    const int64_t violation = from_end[2 * i];
    if (check.answer != nullptr) {
      *check.answer = violation == 0;
    } else if (violation != 0) {
      explain(check, check.values.size - violation);
    } else if (check.may_be_even != nullptr && from_end[2 * i + 1] == 0) {
      check.may_be_even->offsets = {};
    }
  }
  pending_.clear();
}

void Checks::explain(const Check& check, int64_t position) const {
  const int64_t value = read_index(*context_, check.values, position);
  const std::string subject = join(check.name, "[", position, "] = ", value);
  const bool is_offsets = check.kind == Kind::kOffsets || check.kind == Kind::kOffsetsWithLast;
  if (!is_offsets && (value < 0 || value >= check.limit)) {
    fail_out_of_range(check.name, position, value, check.limit, check.limit_name);
  }
  if (position == 0) {
    require(value == 0, subject, ", but must be 0");
  } else {
    const int64_t previous = read_index(*context_, check.values, position - 1);
    require(value >= previous, subject, " is below the ", previous,
            " before it, but the values must not decrease");
  }
  fail(subject, value > check.limit ? " is past" : " ends short of", " the number of ",
       check.limit_name, ", ", check.limit);
}

}  // namespace tsg
