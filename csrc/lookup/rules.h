// The registry through which ops find and apply the optimizers' rules. core/rule.h says how to
// write a rule.
#pragma once

#include "core/rule.h"
#include "device/faults.h"
#include "lookup/pool.h"

namespace tsg {

// The tensors and settings of one parameter's step. The slots have the table's sum type. The
// gradient has either that type or the table's own.
struct Update {
  Matrix table;
  std::array<Matrix, kMaxSlots> slots;  // a per-row slot has one column
  Settings settings;
  // An optional bitmap with a bit for each row. `check_rows` sets the bit once the row has passed
  // and will never need checking again.
  int64_t* trained_rows = nullptr;
};

// A hook that runs before the update of `count` of a step's rows, from the `first` on. A CPU calls
// it for a few rows at a time, so that the update finds them in the cache.
using BeforeUpdate = std::function<void(int64_t first, int64_t count)>;

struct Rule {
  std::string_view name;
  std::span<const Setting> settings;
  std::span<const Slot> slots;

  // Throws if the settings conflict for a table of this type. Each is already within its range.
  void (*check_together)(const Settings& settings, DType dtype);

  // Updates the rows that `gradient` sums. The settings have passed `check`.
  void (*apply)(const Context& context, const Pooling& gradient, const Update& update);

  // A rule may refuse a step because of what its rows hold. `may_refuse` says whether these
  // settings allow that, and `check_rows` records a refusal in `fault`.
  bool (*may_refuse)(const Settings& settings) = [](const Settings& /*settings*/) { return false; };
  void (*check_rows)(const Context& context, const Pooling& gradient, const Update& update,
                     Finding subject, Fault* fault) = nullptr;

  // Throws for a bad setting, with the name that the caller knows it by.
  void check(const Settings& values, DType dtype) const;
};

// Registers a rule as the library loads. It returns true, so that it can initialise a constant.
bool add_rule(const Rule& rule);

const Rule& find_rule(std::string_view name);

}  // namespace tsg
