// The ops through which Python reaches the library for anything but tensor arithmetic. None of them
// depends on a device.
#include <iomanip>

#include "core/line_splitter.h"
#include "ops/host_memory.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

// Describes a rule as JSON: each setting with its default, and the fields of each slot.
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

// Runs LineSplitter over `text`. Returns its splits and lines, which may be longer than what it
// filled in, and three counts: the rows, the lines, and the cells of the bad line at which it
// stopped, or 0.
std::tuple<Tensor, Tensor, std::vector<int64_t>> split_lines(const Tensor& text, int64_t separator,
                                                             int64_t columns,
                                                             bool keeps_empty_rows) {
  const Call call("text", text);
  require_type("text", text, ScalarType::Byte);
  require(text.is_cpu() && text.is_contiguous(), "text must be contiguous, and on the CPU");
  require_count("separator", separator, 127);
  require(columns >= 1, "columns is ", columns, ", but must be at least 1");
  LineSplitter splitter(static_cast<uint8_t*>(text.mutable_data_ptr()), text.numel(), separator,
                        columns, keeps_empty_rows);
  const int64_t most = splitter.count_cell_ends();
  const Tensor splits = call.empty({most + 1}, ScalarType::Long);
  const Tensor lines = call.empty({most / columns}, ScalarType::Long);
  const int64_t bad_cells = splitter.split(static_cast<int64_t*>(splits.mutable_data_ptr()),
                                           static_cast<int64_t*>(lines.mutable_data_ptr()));
  return {splits, lines, {splitter.num_rows, splitter.num_lines, bad_cells}};
}

}  // namespace

STABLE_TORCH_LIBRARY(_torch_sparsegrad, library) {
  library.def("describe_rule(str rule) -> str");
  library.def("check_settings(str rule, float[] settings, ScalarType dtype) -> ()");
  library.def("advise_huge_pages(Tensor table) -> ()");
  library.def(
      "split_lines(Tensor(a!) text, int separator, int columns, bool keeps_empty_rows) -> "
      "(Tensor, Tensor, int[])");
  library.def("release_freed_pages() -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_sparsegrad, CompositeExplicitAutograd, library) {
  implement<describe_rule>(library, "describe_rule");
  implement<check_settings>(library, "check_settings", "a parameter group");
  implement<advise>(library, "advise_huge_pages");
  implement<split_lines>(library, "split_lines");
  implement<release_freed_pages>(library, "release_freed_pages");
}

}  // namespace tsg
