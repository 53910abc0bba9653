// One step of any rule over many parameters. Everything is checked, and all scratch memory taken,
// before the first of them changes.
//
// For each parameter, `slots` and `settings` list the rule's slots and settings in the rule's
// order, and `counters` has the step's number and a seed. A parameter's gradient is one term or
// more. Each term is an entry of `grads`, with the bags of the lookup that it came through: see
// ListedBags. A dense gradient is a single term with no ids. `trained_rows` is either empty, or has
// for each parameter None or the int64 words of Update::trained_rows.
#include "core/limits.h"
#include "lookup/products.h"
#include "ops/bag_arguments.h"
#include "ops/plan.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

constexpr size_t kCounters = 2;

// One parameter's share of the step.
struct Job {
  Update update;
  std::vector<int64_t> terms;   // the positions of the parameter's terms in the op's lists
  bool distinct = false;        // whether the only term already has one row for each updated row
  bool may_be_refused = false;  // whether the rule may refuse the step for what the rows hold
  int64_t work = 0;
  std::optional<RowGradient> gradient;
};

class Step {
 public:
  Step(const Rule& rule, const Tensors& params)
      : rule_(rule), params_(params), call_({"params", 0}, params[0]), jobs_(params.size()) {}

  void read_state(const Tensors& slots, const std::vector<double>& settings,
                  const std::vector<int64_t>& counters) {
    require_length("slots", slots.size(), params_.size() * rule_.slots.size());
    require_length("settings", settings.size(), params_.size() * rule_.settings.size());
    require_length("counters", counters.size(), params_.size() * kCounters);
    for (int64_t i = 0; i < std::ssize(params_); ++i) {
      Update& update = jobs_[i].update = read_parameter(writes_, {"params", i}, params_[i], rule_);
      for (size_t k = 0; k < rule_.slots.size(); ++k) {
        const Slot& slot = rule_.slots[k];
        update.slots.at(k) = read_slot(writes_, {slot.name, i}, slots[i * rule_.slots.size() + k],
                                       params_[i], slot.per);
      }
      set_in_order(update.settings, settings.data() + i * rule_.settings.size());
      update.settings.step = counters[i * kCounters];
      update.settings.seed = counters[i * kCounters + 1];
      require_count("step", update.settings.step, INT64_MAX);
      rule_.check(update.settings, update.table.dtype);
      jobs_[i].may_be_refused = rule_.may_refuse(update.settings);
    }
  }

  void read_trained_rows(const std::vector<OptionalTensor>& trained_rows) {
    if (!trained_rows.empty()) {
      require_length("trained_rows", trained_rows.size(), params_.size());
    }
    for (int64_t i = 0; i < std::ssize(trained_rows); ++i) {
      if (const OptionalTensor& words = trained_rows[i]) {
        const Name name("trained_rows", i);
        Update& update = jobs_[i].update;
        update.trained_rows = writes_.target(name, *words).row<int64_t>(0);
        require_type(name, *words, ScalarType::Long);
        require_shape(name, *words, {divide_up(update.table.rows, 64)});
        require(words->is_contiguous(), name, " is not contiguous");
      }
    }
  }

  void read_gradients(const Tensors& grads, const ListedBags& bags) {
    require_length("grads", grads.size(), bags.size());
    terms_.resize(grads.size());
    checked_.resize(grads.size());
    for (int64_t t = 0; t < bags.size(); ++t) {
      jobs_[bags.table(t)].terms.push_back(t);
    }
    for (int64_t i = 0; i < std::ssize(jobs_); ++i) {
      Job& job = jobs_[i];
      require(!job.terms.empty(), Name("params", i), " has no gradient");
      const auto has_own_type = [&](int64_t t) {
        return grads[t].defined() && grads[t].scalar_type() == params_[i].scalar_type();
      };
      const bool keeps_type = std::ranges::all_of(job.terms, has_own_type);
      checks_.concern(job.update.table.data);
      for (const int64_t t : job.terms) {
        const Tensor grad = read_grad(t, grads[t], params_[i], keeps_type);
        bags.is_resolved(t) ? read_resolved(t, bags, grad) : read_bags(t, bags, grad);
      }
      int64_t num_ids = 0;
      for (const int64_t t : job.terms) {
        num_ids += terms_[t].bags.num_ids;
        job.work += 4 * pooling_work(terms_[t].bags, terms_[t].grad);
      }
      if (job.terms.size() > 1) {
        require_count("the number of ids in one table's lookups", num_ids, kMaxIds);
      }
    }
  }

  void run(bool check_only) {
    writes_.require_disjoint();
    checks_.run_or_defer();
    const bool may_refuse = std::ranges::any_of(jobs_, &Job::may_be_refused);
    if (check_only && !may_refuse) {
      return;
    }
    std::optional<FaultLog> refusals;
    Fault* refusal = may_refuse ? refusals.emplace(call_, /*may_defer=*/true).record() : nullptr;
    const auto work = [&](int64_t i) { return jobs_[i].work; };
    for_each_job(call_, std::ssize(jobs_), work, [&](int64_t i) {
      Job& job = jobs_[i];
      prepare(job);
      if (job.may_be_refused) {
        const Finding subject{.table = job.update.table.data, .name = {"params", i}};
        job.gradient.value().check_rows(rule_, job.update, subject, refusal);
      }
    });
    if (refusals) {
      refusals->raise();
    }
    if (check_only) {
      return;
    }
    if (const Fault* status = call_.status()) {
      const auto halted = snapshot_claims(call_, status);
      for_each_part(call_, std::ssize(jobs_),
                    [&](int64_t i) { jobs_[i].gradient.value().halt_if(halted.get()); });
    }
    for_each_job(call_, std::ssize(jobs_), work,
                 [&](int64_t i) { jobs_[i].gradient.value().apply(rule_, jobs_[i].update); });
    writes_.finish();
  }

 private:
  // The terms of one parameter are summed together, so they need one type.
  Tensor read_grad(int64_t t, const Tensor& grad, const Tensor& param, bool keeps_type) {
    const Name name("grads", t);
    call_.require_usable(name, grad);
    require_float(name, grad);
    require_gradient_type(name, grad, param);
    writes_.input(name, grad);
    const ScalarType type = sum_type(param.scalar_type());
    return keeps_type || grad.scalar_type() == type ? grad
                                                    : widened_.emplace_back(call_.copy(grad, type));
  }

  // These bags need no checks: the lookup checked them, and Python cannot have changed them since.
  void read_resolved(int64_t t, const ListedBags& listed, const Tensor& grad) {
    const ResolvedBags& resolved = Handles<ResolvedBags>::find({"ids", t}, listed[t].ids);
    terms_[t] = resolved.term(call_, listed.part(t), {"grads", t}, grad, memory_);
    const ResolvedBags::Part& part = resolved.parts[listed.part(t)];
    const int64_t i = listed.table(t);
    require_shape({"params", i}, params_[i], {part.num_rows, part.width});
  }

  // Grouping reads the offsets and weights before anything is written, so they may share memory
  // with the parameters and slots.
  void read_bags(int64_t t, const ListedBags& listed, const Tensor& grad) {
    const int64_t i = listed.table(t);
    Job& job = jobs_[i];
    const bool alone = job.terms.size() == 1;
    const Matrix source =
        call_.float_rows({"grads", t}, grad, smaller<int64_t>(params_[i].dim(), 1));
    if (!listed.has_ids(t)) {
      require(
          alone, Name("grads", t),
          " is dense, but is not its parameter's only term; add the terms into one dense gradient");
      require_shape({"grads", t}, grad, shape_of(params_[i]));
      terms_[t] = {source, single_entry_bags(source.rows)};
      job.distinct = true;
      return;
    }
    require(params_[i].dim() > 0, Name("params", i),
            " is a scalar, but its gradient has rows; pass a dense gradient");
    const BagArguments arguments = listed[t];
    checked_[t] = &arguments.read(call_, checks_, job.update.table.rows, source.dtype);
    terms_[t] = {source, *checked_[t]};
    if (alone && !arguments.mode && !arguments.padding_idx) {
      checks_.ask_if_increasing(checked_[t]->ids, &job.distinct);
    }
    writes_.input({"ids", t}, arguments.ids);
    require_shape({"grads", t}, grad, with_leading({checked_[t]->num_bags}, params_[i]));
  }

  void prepare(Job& job) const {
    std::vector<Term> terms;
    terms.reserve(job.terms.size());
    for (const int64_t t : job.terms) {
      terms.push_back(checked_[t] != nullptr ? Term{terms_[t].grad, *checked_[t]} : terms_[t]);
    }
    if (job.distinct) {
      job.gradient.emplace(call_, terms[0].grad, terms[0].bags.ids);
    } else {
      job.gradient.emplace(call_, terms, job.update.table.rows);
    }
  }

  const Rule& rule_;
  const Tensors& params_;
  Call call_;
  Checks checks_{call_};
  Writes writes_{call_};
  std::vector<Job> jobs_;
  std::vector<Term> terms_;
  // For each term, the bags that checks_ owns and may change, or null.
  std::vector<const Bags*> checked_;
  std::vector<std::shared_ptr<void>> memory_;
  Tensors widened_;
};

void update(const std::string& rule, const Tensors& params, const Tensors& slots,
            const std::vector<double>& settings, const std::vector<int64_t>& counters,
            const Tensors& grads, const std::vector<OptionalTensor>& arrays,
            const std::vector<int64_t>& layouts, const std::vector<OptionalTensor>& trained_rows,
            bool check_only) {
  require(!params.empty(), "params is empty");
  Step step(find_rule(rule), params);
  step.read_state(slots, settings, counters);
  step.read_trained_rows(trained_rows);
  step.read_gradients(grads, {arrays, layouts, params.size()});
  step.run(check_only);
}

}  // namespace

TSG_KERNELS(library) {
  implement<update>(library, "_update_", "step");
}

}  // namespace tsg
