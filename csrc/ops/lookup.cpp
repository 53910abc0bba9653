#include "ops/lookup.h"

#include "core/limits.h"
#include "device/device.h"
#include "lookup/indexing.h"
#include "lookup/products.h"
#include "ops/bag_arguments.h"
#include "ops/key_lookup.h"
#include "ops/register.h"

namespace tsg {
namespace {

// The state and helpers that FeatureLookup and StackLookup share.
class PlanRun {
 public:
  explicit PlanRun(const LookupArguments& arguments)
      : given_(arguments),
        features_(arguments.plan.features),
        call_(name_of(0), arguments.matrices[0]) {
    if (given_.kept != nullptr) {
      given_.kept->device_index = given_.matrices[0].get_device_index();
    }
    for (const Plan::Feature& feature : features_) {
      require_count("a feature's matrix", feature.matrix, std::ssize(given_.matrices) - 1);
      const int64_t tables = given_.hashed != nullptr ? std::ssize(given_.hashed->admits) : 0;
      require(feature.hash_table < tables, "the plan reads hash table ", feature.hash_table,
              ", but the call has ", tables);
      require(feature.hash_table < 0 ||
                  (std::ssize(given_.hashed->places) == kPlaceFields * tables &&
                   given_.hashed->places[kPlaceFields * feature.hash_table] == feature.matrix),
              "places disagrees with the plan");
    }
  }

 protected:
  Name name_of(int64_t matrix) const {
    const bool is_alone = given_.plan.layouts.empty() && features_.size() == 1;
    return is_alone ? Name("table") : Name(given_.name, matrix);
  }

  Matrix read_matrix(int64_t matrix) {
    const Tensor& tensor = given_.matrices[matrix];
    const Matrix rows = call_.table(name_of(matrix), tensor);
    require_dims(name_of(matrix), tensor, 2);
    require_float(name_of(matrix), tensor);
    return rows;
  }

  // Allocates an array that lives as long as the kept bags, or as the call if no bags are kept.
  template <class T>
  T* array(int64_t count) {
    auto& owner = given_.kept != nullptr ? given_.kept->memory : memory_;
    return static_cast<T*>(owner.emplace_back(call_.allocate(count, sizeof(T))).get());
  }

  Indices indices(int64_t count, bool is_int64 = false) {
    return is_int64 ? Indices(array<int64_t>(count), count) : Indices(array<int32_t>(count), count);
  }

  const LookupArguments& given_;
  const std::vector<Plan::Feature>& features_;
  Call call_;
  Checks checks_{call_};
  std::vector<std::shared_ptr<void>> memory_;
  const bool has_keys_ = std::ranges::any_of(
      features_, [](const Plan::Feature& feature) { return feature.hash_table >= 0; });
  // A lookup that changes a hash table must know first that its input is good.
  const bool may_defer_ = !has_keys_ || given_.hashed == nullptr || !given_.hashed->trains();
};

// Each feature has an input and an output of its own.
class FeatureLookup : PlanRun {
 public:
  using PlanRun::PlanRun;

  Tensors run() {
    require_length("arrays", given_.arrays.size(), 3 * features_.size());
    const int64_t count = std::ssize(features_);
    parts_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      read_feature(i);
    }
    if (!has_keys_ || !waits_to_read()) {  // with keys, a GPU waits for all its verdicts at once
      checks_.run_or_defer();
    }
    Tensors outputs;
    outputs.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      Shape shape = features_[i].mode ? Shape{parts_[i].bags->num_bags} : shape_of(ids_of(i));
      shape.push_back(parts_[i].table.width);
      outputs.push_back(call_.empty(shape, given_.matrices[features_[i].matrix].scalar_type()));
    }
    if (has_keys_) {
      find_rows_of_keys();
    }
    const auto work = [&](int64_t i) { return pooling_work(*parts_[i].bags, parts_[i].table); };
    for_each_job(call_, count, work, [&](int64_t i) {
      const auto& [table, bags] = parts_[i];
      const Matrix out = new_rows(outputs[i], outputs[i].dim() - 1);
      if (features_[i].mode) {
        Lookup(call_, table, *bags).write(out);
      } else {  // padding reads its stored row, as in torch
        gather_rows(call_, table, bags->ids, out);
      }
    });
    if (given_.kept != nullptr) {
      for_each_part(call_, count, [&](int64_t i) { keep(i); });
    }
    return outputs;
  }

 private:
  struct Part {
    Matrix table;
    Bags* bags;  // the checks own them
  };

  const Tensor& ids_of(int64_t i) const {
    require(given_.arrays[3 * i].has_value(), Name("ids", i), " is None, but must be a tensor");
    return given_.arrays[3 * i].value();
  }

  // Ids that are kept are copied as they are checked. 32 bits halve their traffic from there on.
  void read_feature(int64_t i) {
    const Plan::Feature& feature = features_[i];
    const Matrix table = read_matrix(feature.matrix);
    checks_.concern(table.data);
    const int64_t position = features_.size() == 1 ? -1 : i;
    const BagArguments arguments{
        ids_of(i),    given_.arrays[3 * i + 1],    given_.arrays[3 * i + 2],
        feature.mode, feature.include_last_offset, feature.padding_idx,
        position};
    Bags& bags = arguments.read_but_trust_ids(call_, checks_, table.rows, table.dtype);
    if (feature.hash_table < 0) {
      const Indices copy =
          given_.kept != nullptr ? indices(bags.num_ids, table.rows > INT32_MAX) : Indices();
      checks_.bag_ids({"ids", position}, bags, table.rows, copy);
    }
    parts_.push_back({table, &bags});
  }

  void find_rows_of_keys() {
    FaultLog log(call_, may_defer_);
    if (waits_to_read()) {
      checks_.start(log.record());
    }
    std::vector<KeyInput> inputs;
    std::vector<KeyFeature> keyed;
    for (size_t i = 0; i < features_.size(); ++i) {
      if (Bags& bags = *parts_[i].bags; features_[i].hash_table >= 0) {
        auto* rows = array<int32_t>(bags.num_ids);
        const StackInput column{single_entry_bags(bags.num_ids, bags.ids), bags.num_ids,
                                /*by_sample=*/true};
        keyed.push_back({features_[i].hash_table, std::ssize(inputs), 0});
        inputs.push_back({column, 1, rows});
        bags.ids = Indices(rows, bags.num_ids);
      }
    }
    const std::vector<bool> complete = look_up_keys(call_, *given_.hashed, inputs, keyed, log);
    for (size_t i = 0; i < features_.size(); ++i) {
      if (features_[i].hash_table >= 0) {
        parts_[i].table = read_matrix(features_[i].matrix);
        parts_[i].bags->padding_id = complete[features_[i].hash_table] ? kNoPadding : kSkippedId;
      }
    }
  }

  // Keeps a feature's bags for the backward pass. The offsets and weights are copied, because the
  // caller may overwrite them before then, even through NumPy.
  void keep(int64_t i) {
    const Matrix& table = parts_[i].table;
    Bags bags = *parts_[i].bags;
    if (bags.offsets.present()) {
      const Indices copy = indices(bags.offsets.size);
      write_offsets(call_, bags, copy);
      bags.offsets = copy;
    }
    if (bags.weights != nullptr) {
      Indices bits;  // of the same size as the weights
      bits.data = const_cast<void*>(bags.weights);
      bits.size = bags.num_ids;
      bits.is_int64 = table.dtype == DType::kFloat64;
      const Indices copy = indices(bags.num_ids, bits.is_int64);
      copy_indices(call_, bits, copy);
      bags.weights = copy.data;
    }
    const int64_t matrix = features_[i].matrix;
    given_.kept->parts.push_back({matrix, table.rows, table.width,
                                  given_.matrices[matrix].scalar_type(), bags.num_bags, table.width,
                                  bags});
  }

  std::vector<Part> parts_;
};

// All features share one input and one output.
class StackLookup : PlanRun {
 public:
  using PlanRun::PlanRun;

  Tensors run() {
    read_input();
    const int64_t count = std::ssize(matrices_);
    const ScalarType type = given_.matrices[0].scalar_type();
    const Tensor out = call_.empty({input_.batch, layouts_[0]->num_columns}, type);
    joined_ = new_rows(out);
    std::vector<bool> is_hashed(count);
    for (const Plan::Feature& feature : features_) {
      is_hashed[feature.matrix] = feature.hash_table >= 0;
    }
    for_each_part(call_, count, [&](int64_t m) {
      if (!is_hashed[m]) {
        bags_[m] = std::make_shared<StackedBags>(call_, *layouts_[m], input_, joined_,
                                                 log_.record(), matrices_[m].data);
      }
    });
    has_keys_ ? find_rows_of_keys(is_hashed) : log_.raise();
    for_each_part(call_, count, [&](int64_t m) {
      const Term& term = bags_[m]->term();
      if (given_.pool_stored) {
        given_.pool_stored(call_, m, term);
      } else {
        Lookup(call_, matrices_[m], term.bags, term.grad_rows).write(term.grad);
      }
      if (given_.kept != nullptr) {
        keep(m, type);
      }
    });
    return {out};
  }

 private:
  void read_input() {
    const Tensors& matrices = given_.matrices;
    require_length("layouts", given_.plan.layouts.size(), matrices.size());
    require_length("arrays", given_.arrays.size(), 3);
    require(given_.arrays[0].has_value(), "ids is None, but must be a tensor");
    for (int64_t m = 0; m < std::ssize(matrices); ++m) {
      const Matrix& rows = matrices_.emplace_back(read_matrix(m));
      require_type(name_of(m), matrices[m], matrices[0].scalar_type());
      const int64_t count = given_.row_counts != nullptr ? (*given_.row_counts)[m] : rows.rows;
      layouts_.push_back(fit_layout({"layouts", m}, given_.plan.layouts[m], count, rows.width));
    }
    bags_.resize(matrices.size());
    const Tensor& ids = given_.arrays[0].value();
    input_ = StackArguments{ids, given_.arrays[1], given_.arrays[2]}.read(
        call_, layouts_[0]->num_inputs, matrices_[0].dtype, checks_, log_.record());
    if (given_.kept != nullptr) {
      given_.kept->stack_input = shape_of(ids);
    }
  }

  void find_rows_of_keys(const std::vector<bool>& is_hashed) {
    const auto rows = call_.scratch<int32_t>(input_.bags.num_ids);
    const KeyInput whole{input_, layouts_[0]->num_inputs, rows.get()};
    std::vector<KeyFeature> keyed;
    for (const Plan::Feature& feature : features_) {
      require(is_hashed[feature.matrix] == (feature.hash_table >= 0),
              "the plan puts a hash table and a plain one into one matrix");
      if (feature.hash_table >= 0) {
        keyed.push_back({feature.hash_table, 0, feature.position});
      }
    }
    const std::vector<bool> complete =
        look_up_keys(call_, *given_.hashed, {&whole, 1}, keyed, log_);
    std::vector<StackInput> inputs(matrices_.size(), input_);
    for (int64_t m = 0; m < std::ssize(matrices_); ++m) {
      inputs[m].bags.ids = Indices(rows.get(), input_.bags.num_ids);
      inputs[m].has_holes = false;
      matrices_[m] = is_hashed[m] ? read_matrix(m) : matrices_[m];
    }
    for (const Plan::Feature& feature : features_) {
      inputs[feature.matrix].has_holes |= feature.hash_table >= 0 && !complete[feature.hash_table];
    }
    memory_.push_back(rows);
    for_each_part(call_, std::ssize(matrices_), [&](int64_t m) {
      if (is_hashed[m]) {
        bags_[m] = std::make_shared<StackedBags>(call_, *layouts_[m], inputs[m], joined_,
                                                 waits_to_read() ? nullptr : log_.record());
      }
    });
    if (!waits_to_read()) {  // a GPU skips a row that is past the plan's table, and need not wait
      log_.raise();
    }
  }

  void keep(int64_t m, ScalarType type) {
    const Bags& bags = bags_[m]->term().bags;
    Indices positions;
    if (bags.weights != nullptr) {
      positions = indices(bags.num_ids);
      bags_[m]->write_input_positions(static_cast<int32_t*>(positions.data));
    }
    given_.kept->parts.push_back({m, matrices_[m].rows, matrices_[m].width, type, joined_.rows,
                                  joined_.width, bags, bags_[m], positions});
  }

  FaultLog log_{call_, may_defer_};
  std::vector<Matrix> matrices_;
  std::vector<SharedLayout> layouts_;
  StackInput input_;
  Matrix joined_;
  std::vector<std::shared_ptr<const StackedBags>> bags_;
};

const char* name_in_errors(const Plan& plan) {
  if (!plan.layouts.empty()) {
    return "embedding_stack: ";
  }
  if (plan.features.size() > 1) {
    return "embedding_bag_collection: ";
  }
  return plan.features[0].mode ? "embedding_bag: " : "embedding: ";
}

template <class List>
const List& or_empty(const std::optional<List>& list) {
  static const List kEmpty;
  return list ? *list : kEmpty;
}

// With `keeps_bags`, it also returns a handle of the ResolvedBags. See HashArguments for the rest.
std::tuple<Tensors, OptionalTensor> look_up_plan(const Tensor& handle,
                                                 const std::vector<OptionalTensor>& arrays,
                                                 bool keeps_bags, const Tensors& matrices,
                                                 const std::optional<Tensors>& indexes,
                                                 const std::optional<std::vector<int64_t>>& places,
                                                 const std::optional<std::vector<bool>>& admits,
                                                 const std::optional<Tensors>& states,
                                                 const std::optional<std::vector<double>>& starts) {
  const Plan& plan = Handles<Plan>::find("plan", handle);
  try {
    const HashArguments hashed{matrices,         or_empty(indexes), or_empty(places),
                               or_empty(admits), or_empty(states),  or_empty(starts)};
    auto kept = keeps_bags ? std::make_shared<ResolvedBags>() : nullptr;
    Tensors outputs = look_up({plan, matrices, arrays, &hashed, kept.get()});
    return {std::move(outputs),
            kept ? OptionalTensor(Handles<ResolvedBags>::give(std::move(kept))) : std::nullopt};
  } catch (...) {
    rethrow_with_prefix(name_in_errors(plan));
  }
}

}  // namespace

Tensors look_up(const LookupArguments& arguments) {
  require(!arguments.matrices.empty(), arguments.name, " is empty");
  return arguments.plan.layouts.empty() ? FeatureLookup(arguments).run()
                                        : StackLookup(arguments).run();
}

TSG_KERNELS(library) {
  implement<look_up_plan>(library, "_look_up", "");
}

}  // namespace tsg
