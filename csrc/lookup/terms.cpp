#include "lookup/terms.h"

#include <algorithm>
#include <numeric>

#include "device/device.h"
#include "launch.h"
#include "lookup/bag_gains.h"

namespace tsg {
namespace {

int64_t address_of(const Matrix& matrix) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data));
}

// Returns whether the term's row numbers in `all` are known to fit in 32 bits.
bool has_small_rows(const Term& term, const Matrix& all) {
  const int64_t first = (address_of(term.grad) - address_of(all)) / all.element_bytes;
  const int64_t last = first + term.grad.rows * term.grad.row_stride;
  return !term.grad_rows.present() && last / all.row_stride <= INT32_MAX;
}

template <class From, class To>
void copy_unpadded(const Context& context, const Bags& bags, const From* from, To* to) {
  const int64_t padding = bags.padding_id;
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    to[j] = static_cast<To>(from[j] == padding ? kSkippedId : from[j]);
  });
}

template <class Id>
void join_ids(const Context& context, const std::vector<Term>& terms, JoinedTerms& joined) {
  const auto ids = context.scratch<Id>(joined.term.bags.num_ids);
  Id* next = ids.get();
  for_each_part(context, std::ssize(terms), [&](int64_t i) {
    const Bags& bags = terms[i].bags;
    bags.ids.typed([&](const auto* from) { copy_unpadded(context, bags, from, next); });
    next += bags.num_ids;
  });
  joined.term.bags.ids = Indices(ids.get(), joined.term.bags.num_ids);
  joined.memory.push_back(ids);
}

// Where one term's values go in the joined arrays. An array that no term needs is null.
template <class S>
struct TermPlace {
  int64_t first_bag;
  int64_t first_id;
  Indices grad_rows;
  int32_t* offsets;
  S* scales;
  S* weights;
};

template <class S>
void place_term(const Context& context, const Term& term, const Matrix& all, TermPlace<S> place) {
  Bags bags = term.bags;
  const auto scales = attach_scales(context, bags, term.grad.dtype);
  const int64_t first_row = first_row_in(all, term.grad);
  const Indices own_rows = term.grad_rows;
  const int64_t row_step = term.grad.row_stride / all.row_stride;
  for_each(context, bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    place.grad_rows.set(place.first_bag + bag, first_row + own_rows.or_position(bag) * row_step);
    if (place.offsets != nullptr) {
      place.offsets[place.first_bag + bag] = static_cast<int32_t>(place.first_id + bags.begin(bag));
    }
    if (place.scales != nullptr) {
      place.scales[place.first_bag + bag] = bags.scale<S>(bag);
    }
  });
  for_each(context, place.weights != nullptr ? bags.num_ids : 0, [=] TSG_HOST_DEVICE(int64_t j) {
    place.weights[place.first_id + j] = bags.weight<S>(j);
  });
}

}  // namespace

Matrix span_matrices(std::span<const Matrix> parts) {
  Matrix all = std::ranges::min(parts, {}, address_of);
  all.rows = all.row_stride = 0;
  for (const Matrix& part : parts) {
    const int64_t distance = (address_of(part) - address_of(all)) / all.element_bytes;
    all.row_stride = std::gcd(all.row_stride, std::gcd(distance, part.row_stride));
    all.rows += part.rows;
  }
  all.row_stride = larger<int64_t>(all.row_stride, 1);
  return all;
}

int64_t first_row_in(const Matrix& spanning, const Matrix& part) {
  return (address_of(part) - address_of(spanning)) / spanning.element_bytes / spanning.row_stride;
}

JoinedTerms join_terms(const Context& context, std::span<const Term> given) {
  JoinedTerms joined;
  Bags& all = joined.term.bags;
  std::vector<Term> terms;
  std::vector<Matrix> grads;
  for (const Term& term : given) {
    if (term.bags.num_ids > 0) {
      terms.push_back(term);
      grads.push_back(term.grad);
      all.num_bags += term.bags.num_bags;
      all.num_ids += term.bags.num_ids;
    }
  }
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(terms, holds, &Term::bags);
  };
  if (any([](const Bags& bags) { return bags.ids.is_int64; })) {
    join_ids<int64_t>(context, terms, joined);
  } else {
    join_ids<int32_t>(context, terms, joined);
  }
  if (terms.empty()) {
    joined.term.grad = given[0].grad;
    return joined;
  }
  joined.term.grad = span_matrices(grads);
  all.bag_size = terms[0].bags.bag_size;
  const bool uneven = any(
      [&](const Bags& bags) { return bags.offsets.present() || bags.bag_size != all.bag_size; });
  const bool scaled = any([](const Bags& bags) { return bags.mode != Mode::kSum; });
  const bool weighted = any([](const Bags& bags) { return bags.weights != nullptr; });
  const bool padded = any([](const Bags& bags) { return bags.padding_id != kNoPadding; });
  const auto array = [&]<class T>(bool needed, int64_t count, T /*type*/) {
    return needed ? static_cast<T*>(
                        joined.memory.emplace_back(context.allocate(count, sizeof(T))).get())
                  : nullptr;
  };
  const bool is_near = std::ranges::all_of(
      terms, [&](const Term& term) { return has_small_rows(term, joined.term.grad); });
  with_sum_type(joined.term.grad.dtype, [&]<class S>() {
    TermPlace<S> place{0,
                       0,
                       is_near ? Indices(array(true, all.num_bags, int32_t{}), all.num_bags)
                               : Indices(array(true, all.num_bags, int64_t{}), all.num_bags),
                       array(uneven, all.num_bags, int32_t{}),
                       array(scaled, all.num_bags, S{}),
                       array(weighted, all.num_ids, S{})};
    for_each_part(context, std::ssize(terms), [&](int64_t i) {
      place_term(context, terms[i], joined.term.grad, place);
      place.first_bag += terms[i].bags.num_bags;
      place.first_id += terms[i].bags.num_ids;
    });
    joined.term.grad_rows = place.grad_rows;
    all.offsets = uneven ? Indices(place.offsets, all.num_bags) : Indices();
    all.scales = place.scales;
    all.weights = place.weights;
  });
  all.mode = scaled ? Mode::kMean : Mode::kSum;  // any mode but kSum makes kernels read the scales
  all.padding_id = padded ? kSkippedId : kNoPadding;
  return joined;
}

std::shared_ptr<void> point_at_gradient(const Context& context, Indices grad_rows, Bags& groups) {
  if (!grad_rows.present()) {
    return nullptr;
  }
  const Indices bags = groups.ids;
  const auto memory = grad_rows.is_int64 ? context.scratch<int64_t>(groups.num_ids) : nullptr;
  const Indices rows = groups.ids = memory ? Indices(memory.get(), groups.num_ids) : bags;
  for_each(context, groups.num_ids,
           [=] TSG_HOST_DEVICE(int64_t j) { rows.set(j, grad_rows[bags[j]]); });
  return memory;
}

}  // namespace tsg
