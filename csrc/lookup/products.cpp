#include "lookup/products.h"

#include "launch.h"
#include "lookup/bag_gains.h"
#include "lookup/indexing.h"

namespace tsg {
namespace {

void count_live_bags(const Context& context, const Pooling& pooling, const int64_t* halted,
                     int64_t* out) {
  const int64_t* live = pooling.live_bags;
  const int64_t all = pooling.bags.num_bags;
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    const int64_t count = live != nullptr ? *live : all;
    *out = *halted != 0 ? 0 : count;
  });
}

}  // namespace

Scratch<int64_t> snapshot_claims(const Context& context, const Fault* fault) {
  auto memory = context.scratch<int64_t>(1);
  int64_t* word = memory.get();
  for_each(context, 1,
           [=] TSG_HOST_DEVICE(int64_t /*only*/) { *word = atomic_read(&fault->claims); });
  return memory;
}

Lookup::Lookup(const Context& context, const Matrix& table, const Bags& bags, Indices targets)
    : context_(&context) {
  pooling_.targets = targets;
  pooling_.source = table;
  pooling_.bags = bags;
  scales_ = attach_scales(context, pooling_.bags, table.dtype);
  prepare_pooling(context, pooling_);
}

RowGradient::RowGradient(const Context& context, const Matrix& grad, const Bags& bags,
                         int64_t num_rows)
    : context_(&context) {
  group({grad, bags}, num_rows);
}

RowGradient::RowGradient(const Context& context, std::span<const Term> terms, int64_t num_rows)
    : context_(&context) {
  if (terms.size() == 1) {
    group(terms[0], num_rows);
  } else {
    const JoinedTerms joined = join_terms(context, terms);
    group(joined.term, num_rows);
  }
}

RowGradient::RowGradient(const Context& context, const Matrix& grad, Indices rows)
    : context_(&context) {
  groups_.bags = single_entry_bags(grad.rows);
  groups_.distinct_ids = rows;
  pool_groups(grad);
}

void RowGradient::group(Term term, int64_t num_rows) {
  const auto scales = attach_scales(*context_, term.bags, term.grad.dtype, /*always=*/true);
  groups_ = group_by_id(*context_, term.bags, num_rows, term.grad.dtype, term.sections);
  groups_.memory.push_back(point_at_gradient(*context_, term.grad_rows, groups_.bags));
  pool_groups(term.grad);
}

void RowGradient::pool_groups(const Matrix& grad) {
  pooling_.source = grad;
  pooling_.bags = groups_.bags;
  pooling_.targets = groups_.distinct_ids;
  pooling_.live_bags = groups_.live_bags;
  prepare_pooling(*context_, pooling_);
}

int64_t RowGradient::count_rows() {
  pooling_.bags.num_bags = groups_.settle_count(*context_);
  return pooling_.bags.num_bags;
}

void RowGradient::halt_if(const int64_t* word) {
  const auto live = context_->scratch<int64_t>(1);
  count_live_bags(*context_, pooling_, word, live.get());
  pooling_.live_bags = live.get();
  groups_.memory.push_back(live);
}

void RowGradient::write_compact(const Matrix& values, Indices rows) const {
  Pooling in_order = pooling_;
  in_order.targets = {};
  write_rows(*context_, in_order, values);
  copy_indices(*context_, groups_.distinct_ids, rows);
}

void RowGradient::write_dense(const Matrix& out) const {
  zero_bytes(*context_, out.data, out.rows * out.width * out.element_bytes);
  write_rows(*context_, pooling_, out);
}

}  // namespace tsg
