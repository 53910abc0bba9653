// The optimizers' rules, as the ops find and apply them. core/rule.h says what one is made of.
#pragma once

#include "core/rule.h"
#include "device/faults.h"
#include "lookup/pool.h"

namespace tsg {

// The slots have the table's sum type, and so has the gradient, if it has not the table's type.
struct Update {
  Matrix table;
  std::array<Matrix, kMaxSlots> slots;  // one that holds a number for each row has one column
  Settings settings;
  // A bit for each row, or null. `check_rows` sets it once the row has passed for good.
  int64_t* trained_rows = nullptr;
};

// Work on `count` of a step's rows, from the `first` on, that must come before their update. A CPU
// does it a few rows at a time, so that the update finds them in the cache.
using BeforeUpdate = std::function<void(int64_t first, int64_t count)>;

struct Rule {
  std::string_view name;
  std::span<const Setting> settings;
  std::span<const Slot> slots;

  // Throws if the settings, each within its range, do not go together for a table of this type.
  void (*check_together)(const Settings& settings, DType dtype);

  // Updates the rows that `gradient` sums. The settings have passed `check`.
  void (*apply)(const Context& context, const Pooling& gradient, const Update& update);

  // A rule may refuse a step for what its rows hold. `check_rows` records that in `fault`.
  bool (*may_refuse)(const Settings& settings) = [](const Settings& /*settings*/) { return false; };
  void (*check_rows)(const Context& context, const Pooling& gradient, const Update& update,
                     Finding subject, Fault* fault) = nullptr;

  // Throws for a bad setting, with the name that the caller knows it by.
  void check(const Settings& values, DType dtype) const;
};

// Each file in rules/ calls this as the library loads. It returns true.
bool add_rule(const Rule& rule);

const Rule& find_rule(std::string_view name);

}  // namespace tsg
