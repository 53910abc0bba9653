// The optimizers' rules, as the ops find and apply them. core/rule.h says what one is made of.
#pragma once

#include "core/rule.h"
#include "kernels/pool.h"

namespace tsg {

// The slots have the table's sum type, and so has the gradient, if it has not the table's type.
struct Update {
  Matrix table;
  std::array<Matrix, kMaxSlots> slots;  // one that holds a number for each row has one column
  Settings settings;
};

struct Rule {
  std::string_view name;
  std::span<const Setting> settings;
  std::span<const Slot> slots;

  // Throws if the settings, each within its range, do not go together for a table of this type.
  void (*check_together)(const Settings& settings, DType dtype);

  // Updates the rows that `gradient` sums. The settings have passed `check`.
  void (*apply)(const Context& context, const Pooling& gradient, const Update& update);

  // Throws for a bad setting, with the name that the caller knows it by.
  void check(const Settings& values, DType dtype) const;
};

// Each file in rules/ calls this as the library loads. It returns true.
bool add_rule(const Rule& rule);

const Rule& find_rule(std::string_view name);

}  // namespace tsg
