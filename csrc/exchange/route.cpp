// The forward half of a Route. route_gradient.cpp has the other.
#include "exchange/route.h"

#include <bit>

#include "launch.h"
#include "lookup/bag_gains.h"
#include "lookup/products.h"

namespace tsg {
namespace {

// Sorts the ids of each bag by their owners, with a cursor for each owner and bag.
struct Dealer {
  Bags bags;
  int64_t* cursors;  // at this one's first bag, in the first owner's row
  int64_t units;     // the length of those rows
  int64_t shards;
  int shift;  // negative unless the shards are a power of two

  Dealer(const Bags& dealt, int64_t* first_cursor, int64_t row_length, int64_t owners)
      : bags(dealt),
        cursors(first_cursor),
        units(row_length),
        shards(owners),
        shift(std::has_single_bit(uint64_t(owners)) ? std::countr_zero(uint64_t(owners)) : -1) {}

  // Calls `body(entry, owner, key, place)`, and moves the cursor on from that place.
  template <class Body>
  void deal(const Context& context, const Body& body) const {
    const Dealer dealer = *this;
    for_each_row(context, bags.num_bags, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
      const int64_t end = team.leads() ? smaller(dealer.bags.end(bag), dealer.bags.num_ids) : 0;
      for (int64_t j = dealer.bags.begin(bag); j < end; ++j) {
        if (const int64_t id = dealer.bags.ids[j]; id >= 0) {
          const int64_t key = dealer.shift >= 0 ? id >> dealer.shift : quotient(id, dealer.shards);
          const int64_t owner = id - key * dealer.shards;
          body(j, owner, key, dealer.cursors[owner * dealer.units + bag]++);
        }
      }
    });
  }
};

struct OnlyCount {
  TSG_HOST_DEVICE void operator()(int64_t /*j*/, int64_t /*owner*/, int64_t /*key*/,
                                  int64_t /*place*/) const {}
};

struct PlaceKey {
  Indices keys;
  const Route::Firsts* firsts;
  int32_t* query_of_entry;  // null if a query is more than one entry

  TSG_HOST_DEVICE void operator()(int64_t j, int64_t owner, int64_t key, int64_t place) const {
    keys.set(place, key);
    if (query_of_entry != nullptr) {
      query_of_entry[j] = int32_t(place - firsts[owner].key + firsts[owner].query);
    }
  }
};

// For each owner, where its rows' keys start and where its bags' do. And where the last ones end.
std::vector<int64_t> read_bounds(const Context& context, const int64_t* cursors, int64_t shards,
                                 int64_t units, int64_t chunks) {
  const auto memory = context.scratch<int64_t>(2 * shards + 1);
  int64_t* bounds = memory.get();
  for_each(context, 2 * shards + 1,
           [=] TSG_HOST_DEVICE(int64_t i) { bounds[i] = cursors[i / 2 * units + i % 2 * chunks]; });
  return download(context, Indices(bounds, 2 * shards + 1));
}

void write_lengths(const Context& context, const int64_t* cursors, int64_t units,
                   const Bags& bag_answers, Indices lengths) {
  for_each(context, lengths.size, [=] TSG_HOST_DEVICE(int64_t i) { lengths.set(i, 1); });
  for_each(context, bag_answers.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    for (int64_t owner = 0; owner < bag_answers.bag_size; ++owner) {
      const int64_t* own = cursors + owner * units + bag;
      lengths.set(bag_answers.ids[bag_answers.begin(bag) + owner], own[1] - own[0]);
    }
  });
}

void list_bag_queries(const Context& context, const Route::Firsts* firsts, int64_t shards,
                      int64_t bags, int32_t* out) {
  for_each(context, bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    for (int64_t owner = 0; owner < shards; ++owner) {
      out[bag * shards + owner] = int32_t(firsts[owner].bag_query + bag);
    }
  });
}

void list_row_queries(const Context& context, const Bags& groups, const int32_t* query_of_group,
                      int64_t entries, bool has_padding, int32_t* out) {
  for_each(context, has_padding ? entries : 0,
           [=] TSG_HOST_DEVICE(int64_t j) { out[j] = kSkippedId; });
  const auto* positions = static_cast<const int32_t*>(groups.ids.data);
  const auto* starts = static_cast<const int32_t*>(groups.offsets.data);
  for_each_row(context, groups.num_bags, entries, [=] TSG_HOST_DEVICE(int64_t group, Team team) {
    for (const int64_t j : team.share(starts[group], starts[group + 1])) {
      out[positions[j]] = query_of_group[group];
    }
  });
}

}  // namespace

Route::Route(const Context& context, RoutedBags by_row, RoutedBags by_bag, int64_t num_rows,
             int64_t shards, DType dtype)
    : by_row_(std::move(by_row)), by_bag_(std::move(by_bag)), shards_(shards), dtype_(dtype) {
  for (RoutedBags* each : {&by_row_, &by_bag_}) {
    each->memory.push_back(attach_scales(context, each->term.bags, dtype, /*always=*/true));
  }
  const Bags& bags = by_row_.term.bags;
  Bags entries = single_entry_bags(bags.num_ids, bags.ids);
  entries.padding_id = bags.padding_id;
  std::vector<Section> sections(by_row_.term.sections.begin(), by_row_.term.sections.end());
  for (Section& section : sections) {
    section.first_bag = section.first_entry;
  }
  if (bags.num_ids > 0) {
    groups_ = group_by_id(context, entries, num_rows, dtype, sections);
  }
  chunks_ = single_entry_bags(groups_.settle_count(context), groups_.distinct_ids);
  chunks_.bag_size = larger<int64_t>(256, 4 * shards);
  chunks_.num_bags = divide_up(chunks_.num_ids, chunks_.bag_size);
  count_keys(context);
}

void Route::count_keys(const Context& context) {
  cursors_ = zeroed<int64_t>(context, shards_ * units() + 1);
  Dealer(chunks_, cursors_.get(), units(), shards_).deal(context, OnlyCount{});
  Dealer(by_bag_.term.bags, cursors_.get() + chunks_.num_bags, units(), shards_)
      .deal(context, OnlyCount{});
  exclusive_scan(context, cursors_.get(), shards_ * units() + 1);
  const auto bounds = read_bounds(context, cursors_.get(), shards_, units(), chunks_.num_bags);
  std::vector<Firsts> firsts;
  for (int64_t owner = 0; owner < shards_; ++owner) {
    const int64_t rows = bounds[2 * owner + 1] - bounds[2 * owner];
    firsts.push_back({num_keys_, num_queries_, num_queries_ + rows});
    num_queries_ += queries_.emplace_back(rows + by_bag_.term.bags.num_bags);
    num_keys_ += keys_.emplace_back(bounds[2 * owner + 2] - bounds[2 * owner]);
  }
  firsts_ = upload(context, firsts);
}

void Route::write_queries(const Context& context, Indices keys, Indices lengths) {
  const Bags& bags = by_bag_.term.bags;
  const auto queries = context.scratch<int32_t>(bags.num_bags * shards_);
  by_bag_.memory.push_back(queries);
  list_bag_queries(context, firsts_.get(), shards_, bags.num_bags, queries.get());
  bag_answers_.num_bags = bags.num_bags;
  bag_answers_.num_ids = bags.num_bags * shards_;
  bag_answers_.bag_size = shards_;
  bag_answers_.ids = Indices(queries.get(), bag_answers_.num_ids);
  bag_answers_.mode = bags.mode;
  bag_answers_.scales = bags.scales;
  if (lengths.present()) {
    write_lengths(context, cursors_.get() + chunks_.num_bags, units(), bag_answers_, lengths);
  }
  Dealer(bags, cursors_.get() + chunks_.num_bags, units(), shards_)
      .deal(context, PlaceKey{keys, firsts_.get(), nullptr});
  place_rows(context, keys);
}

void Route::place_rows(const Context& context, Indices keys) {
  query_of_group_ = context.scratch<int32_t>(chunks_.num_ids);
  Dealer(chunks_, cursors_.get(), units(), shards_)
      .deal(context, PlaceKey{keys, firsts_.get(), query_of_group_.get()});
  row_answers_ = by_row_.term.bags;
  const auto queries = context.scratch<int32_t>(row_answers_.num_ids);
  by_row_.memory.push_back(queries);
  list_row_queries(context, groups_.bags, query_of_group_.get(), row_answers_.num_ids,
                   row_answers_.padding_id != kNoPadding, queries.get());
  row_answers_.ids = Indices(queries.get(), row_answers_.num_ids);
}

void Route::pool(const Context& context, const Matrix& answers, const Matrix& out) const {
  if (row_answers_.bag_of_entry.present()) {
    pool_unordered(context, answers, row_answers_, out);
    return;
  }
  for (const auto& [bags, term] :
       {std::pair(&row_answers_, &by_row_.term), std::pair(&bag_answers_, &by_bag_.term)}) {
    if (bags->num_bags > 0) {
      Lookup(context, answers, *bags, term->grad_rows).write(cells_of(*term, out));
    }
  }
}

}  // namespace tsg
