// One optimizer step over many parameters. Everything is checked, and all scratch memory taken,
// before the first of them changes.
//
// A gradient is dense (no ids), sparse (a vector of ids, one for each row of grad, which may
// repeat) or deferred (bags, with grad the gradient of their pooled rows). `layouts` holds the
// combiner, include_last_offset and padding_idx of each, and `settings` the rule's numbers.
#include "kernels/products.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

using Tensors = std::vector<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

constexpr size_t kLayoutSize = 3;

struct Gradients {
  const Tensors& grads;
  const OptionalTensors& ids;
  const OptionalTensors& offsets;
  const OptionalTensors& weights;
  const std::vector<int64_t>& layouts;
};

struct Job {
  Update update;
  Matrix grad;
  const Bags* bags = nullptr;  // the checks own them
  bool distinct = false;       // whether grad already has one row for each updated row
  std::optional<RowGradient> gradient;
};

class Step {
 public:
  Step(const Tensors& params, const Gradients& gradients)
      : params_(params),
        gradients_(gradients),
        call_({"params", 0}, first_of(params)),
        jobs_(params.size()) {
    require_length("grads", gradients.grads.size(), params.size());
    require_length("ids", gradients.ids.size(), params.size());
    require_length("offsets", gradients.offsets.size(), params.size());
    require_length("weights", gradients.weights.size(), params.size());
    require_length("layouts", gradients.layouts.size(), params.size() * kLayoutSize);
    for (int64_t i = 0; i < std::ssize(params); ++i) {
      jobs_[i].update.table = read_parameter(writes_, {"params", i}, params[i]);
      read_gradient(i);
    }
  }

  Update& update(int64_t i) { return jobs_[i].update; }

  void read_slots(const char* name, const Tensors& slots, Matrix Update::* slot) {
    require_length(name, slots.size(), params_.size());
    for (int64_t i = 0; i < std::ssize(slots); ++i) {
      jobs_[i].update.*slot = read_slot(writes_, {name, i}, slots[i], params_[i]);
    }
  }

  void run(bool check_only) {
    writes_.require_disjoint();
    checks_.run();
    if (check_only) {
      return;
    }
    const auto work = [&](int64_t i) { return 4 * pooling_work(*jobs_[i].bags, jobs_[i].grad); };
    for_each_job(call_, std::ssize(jobs_), work, [&](int64_t i) {
      Job& job = jobs_[i];
      if (job.distinct) {
        job.gradient.emplace(call_, job.grad, job.bags->ids);
      } else {
        job.gradient.emplace(call_, job.grad, *job.bags, job.update.table.rows);
      }
    });
    for_each_job(call_, std::ssize(jobs_), work,
                 [&](int64_t i) { jobs_[i].gradient.value().apply(jobs_[i].update); });
    writes_.finish();
  }

 private:
  static const Tensor& first_of(const Tensors& params) {
    require(!params.empty(), "params is empty");
    return params[0];
  }

  void read_gradient(int64_t i) {
    Job& job = jobs_[i];
    const Tensor& param = params_[i];
    const Tensor& grad = gradients_.grads[i];
    const OptionalTensor& ids = gradients_.ids[i];
    const Name name("grads", i);
    job.grad = call_.float_rows(name, grad, smaller<int64_t>(param.dim(), 1));
    require_gradient_type(name, grad, param);
    writes_.input(name, grad);
    const bool pooled = gradients_.offsets[i] || gradients_.weights[i];
    if (!ids) {
      require(!pooled, Name("ids", i), " is None, but its offsets or weights are not");
      require_shape(name, grad, shape_of(param));
      job.bags = &checks_.keep(single_entry_bags(job.grad.rows));
      job.distinct = true;
      return;
    }
    require(param.dim() > 0, Name("params", i), " is a scalar, but its gradient has rows");
    if (pooled || ids->dim() != 1) {
      job.bags = &read_bags(i, *ids);
    } else {
      job.bags = &checks_.keep(single_entry_bags(ids->numel(), call_.indices({"ids", i}, *ids)));
      checks_.in_range({"ids", i}, job.bags->ids, job.update.table.rows, "the parameter's rows");
      checks_.ask_if_increasing(job.bags->ids, &job.distinct);
    }
    writes_.input({"ids", i}, *ids);
    require_shape(name, grad, with_leading({job.bags->num_bags}, param));
  }

  // Grouping reads the offsets and weights before anything is written, so they may be anywhere.
  const Bags& read_bags(int64_t i, const Tensor& ids) {
    const int64_t* layout = gradients_.layouts.data() + i * kLayoutSize;
    require_count("the combiner in layouts", layout[0], static_cast<int64_t>(Combiner::kSqrtN));
    const BagArguments arguments{ids,
                                 gradients_.offsets[i],
                                 gradients_.weights[i],
                                 static_cast<Combiner>(layout[0]),
                                 layout[1] != 0,
                                 listed_padding(layout[2]),
                                 i};
    return arguments.read(call_, checks_, jobs_[i].update.table.rows, jobs_[i].grad.dtype);
  }

  const Tensors& params_;
  Gradients gradients_;
  Call call_;
  Checks checks_{call_};
  Writes writes_{call_};
  std::vector<Job> jobs_;
};

void ftrl(const Tensors& params, const Tensors& accumulators, const Tensors& linears,
          const Tensors& grads, const OptionalTensors& ids, const OptionalTensors& offsets,
          const OptionalTensors& weights, const std::vector<int64_t>& layouts,
          const std::vector<double>& numbers, bool check_only) {
  constexpr size_t kNumbers = 10;
  require_length("settings", numbers.size(), params.size() * kNumbers);
  Step step(params, {grads, ids, offsets, weights, layouts});
  step.read_slots("accumulators", accumulators, &Update::first_slot);
  step.read_slots("linears", linears, &Update::second_slot);
  for (int64_t i = 0; i < std::ssize(params); ++i) {
    const double* n = numbers.data() + i * kNumbers;
    const FtrlSettings settings{n[0], n[1], n[2], n[3],      n[4],
                                n[5], n[6], n[7], n[8] != 0, n[9] != 0};
    check_settings(settings, {"lr", "lr_power", "l1", "l2", "multiply_linear_by_lr"},
                   step.update(i).table.dtype);
    step.update(i).settings = settings;
  }
  step.run(check_only);
}

int64_t whole_number(const char* name, double value, double lowest) {
  require(value >= lowest && value <= 0x1p53, name, " is ", value, ", but must be in [", lowest,
          ", 2^53]");
  return static_cast<int64_t>(value);
}

void adagrad(const Tensors& params, const Tensors& sums, const Tensors& grads,
             const OptionalTensors& ids, const OptionalTensors& offsets,
             const OptionalTensors& weights, const std::vector<int64_t>& layouts,
             const std::vector<double>& numbers, bool check_only) {
  constexpr size_t kNumbers = 7;
  require_length("settings", numbers.size(), params.size() * kNumbers);
  Step step(params, {grads, ids, offsets, weights, layouts});
  step.read_slots("sums", sums, &Update::first_slot);
  for (int64_t i = 0; i < std::ssize(params); ++i) {
    const double* n = numbers.data() + i * kNumbers;
    const AdagradSettings settings{n[0],
                                   n[1],
                                   n[2],
                                   n[3],
                                   n[4] != 0,
                                   whole_number("step", n[5], 1),
                                   whole_number("seed", n[6], 0)};
    check_settings(settings, step.update(i).table.dtype);
    step.update(i).settings = settings;
  }
  step.run(check_only);
}

}  // namespace

TSG_KERNELS(library) {
  implement<ftrl>(library, "_ftrl_");
  implement<adagrad>(library, "_adagrad_");
}

}  // namespace tsg
