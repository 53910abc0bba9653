// The kernels of the SparseCore updates that ops/csr_update_ops.h lists.
#include "device/checks.h"
#include "lookup/products.h"
#include "ops/csr_arguments.h"
#include "ops/csr_update_ops.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

using Limit = std::optional<double>;

// The learning rate may stay on the CPU, which saves CUDA a wait.
double read_learning_rate(const Call& call, const Tensor& rate) {
  require(rate.defined(), "learning_rate is None, but must be a tensor");
  require(rate.numel() == 1, "learning_rate has shape ", ShapeOf{rate},
          ", but must have one element");
  require_float("learning_rate", rate);
  require_storage("learning_rate", rate);
  const Matrix cell = view_as_matrix(rate, 0).value();
  return with_float_type(cell.dtype, [&]<class T>() -> double {
    return Sum<T>(rate.is_cpu() ? *cell.row<T>(0) : read_value(call, cell.row<T>(0)));
  });
}

// An update's arguments, apart from those that say which rows its gradient goes to.
struct CsrUpdate {
  const CsrUpdateOp* op;
  Tensor grad;
  Tensor learning_rate;
  std::vector<Tensor> written;
  std::vector<double> settings;
  std::string table_name;
  Limit clip_min;
  Limit clip_max;

  Settings& fill(Settings& values, const Call& call) const {
    values.set("lr", read_learning_rate(call, learning_rate), "learning_rate");
    values.set(kClipMin.name, clip_min.value_or(kClipMin.unset), kClipMin.name);
    values.set(kClipMax.name, clip_max.value_or(kClipMax.unset), kClipMax.name);
    for (size_t i = 0; i < settings.size(); ++i) {
      values.set(op->settings[i].in_rule, settings[i], op->settings[i].argument);
    }
    return values;
  }

  // Checks the arguments, and then applies the gradient that `read_gradient(call, grad,
  // table_rows)` returns, if it returns one.
  template <class ReadGradient>
  void run(const ReadGradient& read_gradient) const try {
    const Rule& rule = find_rule(op->rule);
    const Tensor& table = written[0];
    Call call("embedding_table", table);
    Writes writes(call);
    Update update = read_parameter(writes, "embedding_table", table, rule);
    require_dims("embedding_table", table, 2);
    for (size_t i = 1; i < written.size(); ++i) {
      update.slots.at(i - 1) = read_slot(writes, op->written[i], written[i], table, Per::kElement);
    }
    const Matrix source = call.float_rows("activation_gradients", grad);
    require_gradient_type("activation_gradients", grad, table);
    require_shape("activation_gradients", grad, {source.rows, update.table.width});
    writes.input("activation_gradients", grad);
    writes.require_disjoint();
    rule.check(fill(update.settings, call), update.table.dtype);
    if (const std::optional<RowGradient> gradient =
            read_gradient(call, source, update.table.rows)) {
      gradient->apply(rule, update);
      writes.finish();
    }
  } catch (...) {
    rethrow_with_prefix(table_name.empty() ? "" : join("table '", table_name, "': "));
  }
};

// Takes an op's arguments off torch's stack, in their order.
struct BoxedArguments {
  StableIValue* next;

  template <class T>
  T take() {
    return boxing::Unbox<T>::from(*next++);
  }
};

// The ops differ in their number of arguments, so this one boxed kernel reads the stack as `op`
// describes it.
void run_op(const CsrUpdateOp& op, bool in_place, StableIValue* values) try {
  BoxedArguments stack{values};
  const CsrTensors csr{stack.take<Tensor>(), stack.take<Tensor>(), stack.take<Tensor>(),
                       stack.take<Tensor>()};
  CsrUpdate update{&op, stack.take<Tensor>(), stack.take<Tensor>(), {}, {}, {}, {}, {}};
  for (size_t i = 0; i < op.written.size(); ++i) {
    update.written.push_back(stack.take<Tensor>());
  }
  const auto minibatches = stack.take<int64_t>();
  for (const CsrSetting& setting : op.settings) {
    update.settings.push_back(setting.is_flag ? double(stack.take<bool>()) : stack.take<double>());
  }
  update.table_name = stack.take<std::string>();
  update.clip_min = stack.take<Limit>();
  update.clip_max = stack.take<Limit>();
  const Topology topology{1, stack.take<int64_t>(), minibatches};

  if (!in_place) {
    const Call call("embedding_table", update.written[0]);
    for (size_t i = 0; i < op.written.size(); ++i) {
      Tensor& tensor = update.written[i];
      call.require_usable(op.written[i], tensor);
      tensor = call.copy(tensor, tensor.scalar_type());
    }
  }
  update.run([&](Call& call, const Matrix& grad, int64_t table_rows) {
    const CsrEntries entries = csr.decode(call, topology, grad.rows, table_rows, grad.dtype);
    return RowGradient(call, grad, entries.bags, table_rows);
  });
  for (size_t i = 0; !in_place && i < op.written.size(); ++i) {
    boxing::push(values + i, update.written[i]);
  }
} catch (...) {
  boxing::rethrow_to_torch(op.name(in_place) + ": ");
}

template <size_t kOp, bool kInPlace>
void kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  run_op(kCsrUpdateOps[kOp], kInPlace, stack);
}

template <class Library, size_t... kOps>
void implement_all(Library& library, std::index_sequence<kOps...> /*ops*/) {
  (library.impl(kCsrUpdateOps[kOps].name(false).c_str(), &kernel<kOps, false>), ...);
  (library.impl(kCsrUpdateOps[kOps].name(true).c_str(), &kernel<kOps, true>), ...);
}

// Applies one rank's share of a collective update: row i of `grad` goes to `rows[i]`. Without
// `rows`, this only checks the arguments. Every rank makes that call before any rank sends a
// gradient.
void update_listed_rows(const std::string& rule, const Tensor& grad, const OptionalTensor& rows,
                        const Tensor& learning_rate, const Tensor& table,
                        const std::vector<Tensor>& states, const std::vector<double>& settings,
                        const std::string& table_name, Limit clip_min, Limit clip_max) {
  const auto* op = std::ranges::find(kCsrUpdateOps, rule, &CsrUpdateOp::rule);
  require(op != kCsrUpdateOps.end(), "rule is '", rule, "', but no CSR op has that rule");
  require_length("states", states.size(), op->written.size() - 1);
  require_length("settings", settings.size(), op->settings.size());
  CsrUpdate update{op, grad, learning_rate, {table}, settings, table_name, clip_min, clip_max};
  update.written.insert(update.written.end(), states.begin(), states.end());
  update.run([&](Call& call, const Matrix& source, int64_t table_rows) {
    std::optional<RowGradient> gradient;
    if (rows) {
      const Indices ids = call.index_vector("rows", *rows);
      require_shape("rows", *rows, {source.rows});
      Checks checks(call);
      checks.in_range("rows", ids, table_rows, "the table's rows");
      checks.run();
      gradient.emplace(call, source, single_entry_bags(ids.size, ids), table_rows);
    }
    return gradient;
  });
}

}  // namespace

TSG_KERNELS(library) {
  implement_all(library, std::make_index_sequence<kCsrUpdateOps.size()>());
  implement<update_listed_rows>(library, "_csr_update_rows_", "a CSR update");
}

}  // namespace tsg
