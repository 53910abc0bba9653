// What the Python package asks of the library beside arithmetic. None of it depends on a device.
#include <iomanip>

#include "ops/host_memory.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

// As JSON: each setting with its value where none is given, and the fields of each slot.
std::string describe_rule(const std::string& name) {
  const Rule& rule = find_rule(name);
  std::string settings;
  for (const Setting& setting : rule.settings) {
    settings +=
        join(settings.empty() ? "" : ",", std::quoted(setting.name), ":\"", setting.unset, '"');
  }
  std::string slots;
  for (const Slot& slot : rule.slots) {
    slots += join(slots.empty() ? "[" : ",[", std::quoted(slot.name), ",",
                  slot.per == Per::kRow ? "true," : "false,", std::quoted(slot.initial), "]");
  }
  return join("{\"settings\":{", settings, "},\"slots\":[", slots, "]}");
}

void check_settings(const std::string& name, const std::vector<double>& values, ScalarType type) {
  const Rule& rule = find_rule(name);
  require_length("settings", values.size(), rule.settings.size());
  Settings settings(rule.settings);
  set_in_order(settings, values.data());
  rule.check(settings, type == ScalarType::Double ? DType::kFloat64 : DType::kFloat32);
}

void advise(const Tensor& table) {
  require(table.is_cpu() && table.is_contiguous(), "table must be contiguous, and on the CPU");
  advise_huge_pages(table.mutable_data_ptr(), table.numel() * int64_t(table.element_size()));
}

}  // namespace

STABLE_TORCH_LIBRARY(_torch_sparsegrad, library) {
  library.def("describe_rule(str rule) -> str");
  library.def("check_settings(str rule, float[] settings, ScalarType dtype) -> ()");
  library.def("advise_huge_pages(Tensor table) -> ()");
  library.def("release_freed_pages() -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_sparsegrad, CompositeExplicitAutograd, library) {
  implement<describe_rule>(library, "describe_rule");
  implement<check_settings>(library, "check_settings", "a parameter group");
  implement<advise>(library, "advise_huge_pages");
  implement<release_freed_pages>(library, "release_freed_pages");
}

}  // namespace tsg
