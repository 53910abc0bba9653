// The forward pass of a Route. route_gradient.cpp has the backward pass.
#include "exchange/route.h"

#include <bit>

#include "launch.h"
#include "lookup/bag_gains.h"
#include "lookup/products.h"

namespace tsg {
namespace {

// Sorts the ids of each bag by their owners, with a cursor for each owner and bag.
struct OwnerSort {
  Bags bags;
  const int64_t* live_ids;  // how many of the ids there are, if only the device knows yet
  int64_t* cursors;         // the first owner's cursor for the first of `bags`
  int64_t units;            // the number of cursors that each owner has
  Place place;

  // Calls `body(entry, owner, key, position)` for each entry. `position` is the value of the cursor
  // for that owner and bag, which is then incremented.
  template <class Body>
  void run(const Context& context, const Body& body) const {
    const OwnerSort whole = *this;
    const auto shards = uint64_t(place.shards);
    const int shift = std::has_single_bit(shards) ? std::countr_zero(shards) : -1;
    for_each_item(context, bags.num_bags, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag) {
      // Local copies, or the compiler would read them again after each write to a cursor.
      const Body own_body = body;
      const Indices ids = whole.bags.ids;
      const Place own = whole.place;
      const int64_t stride = whole.units;
      int64_t* first_cursor = whole.cursors + bag;
      const int64_t count = whole.live_ids != nullptr ? *whole.live_ids : whole.bags.num_ids;
      const int64_t end = smaller(whole.bags.end(bag), count);
      for (int64_t j = whole.bags.begin(bag); j < end; ++j) {
        if (const int64_t id = ids[j]; id >= 0) {
          const int64_t key = shift >= 0 ? id >> shift : id / own.shards;
          // This rank goes last. A branch on the holder would be mispredicted half of the time.
          const int64_t holder = id - key * own.shards;
          const int64_t is_before = (holder - own.rank) >> 63;  // as a mask
          const int64_t is_after = (own.rank - holder) >> 63;
          const int64_t owner =
              holder + is_after + (~(is_before | is_after) & (own.shards - 1 - own.rank));
          own_body(j, owner, key, first_cursor[owner * stride]++);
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

void write_bounds(const Context& context, const int64_t* cursors, int64_t shards, int64_t units,
                  int64_t chunks, int64_t* bounds) {
  for_each(context, 2 * shards + 1,
           [=] TSG_HOST_DEVICE(int64_t i) { bounds[i] = cursors[i / 2 * units + i % 2 * chunks]; });
}

void write_piece_offsets(const Context& context, const BagPieces& cuts, Indices offsets) {
  for_each(context, offsets.size, [=] TSG_HOST_DEVICE(int64_t piece) {
    const int64_t bags = cuts.whole.num_bags;
    const int64_t bag =
        first_reaching(bags, [&](int64_t each) { return cuts.first_piece(each + 1) > piece; });
    const bool starts_bag = bag == bags || piece == cuts.first_piece(bag);
    offsets.set(piece, starts_bag ? cuts.whole.begin(bag) : (piece - bag) << cuts.bits);
  });
}

void write_lengths(const Context& context, const int64_t* cursors, int64_t units,
                   const BagPieces& cuts, const Bags& bag_answers, Indices lengths) {
  for_each(context, lengths.size, [=] TSG_HOST_DEVICE(int64_t i) { lengths.set(i, 1); });
  for_each(context, bag_answers.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    const int64_t first = cuts.first_piece(bag);
    const int64_t end = cuts.first_piece(bag + 1);
    for (int64_t owner = 0; owner < bag_answers.bag_size; ++owner) {
      const int64_t* own = cursors + owner * units;
      lengths.set(bag_answers.ids[bag_answers.begin(bag) + owner], own[end] - own[first]);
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
             Place place, DType dtype, HostReads& reads)
    : by_row_(std::move(by_row)),
      by_bag_(std::move(by_bag)),
      rank_(place.rank),
      shards_(place.shards),
      dtype_(dtype) {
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
  chunks_ = single_entry_bags(groups_.bags.num_bags, groups_.distinct_ids);
  // One thread sorts a chunk, so a GPU takes short chunks. Each chunk needs a cursor for each
  // shard, so chunks grow with the number of shards.
  chunks_.bag_size =
      waits_to_read() ? larger<int64_t>(1, shards_ / 8) : larger<int64_t>(256, 4 * shards_);
  chunks_.num_bags = divide_up(chunks_.num_ids, chunks_.bag_size);
  cut_bags(context);
  count_keys(context, reads);
}

void Route::cut_bags(const Context& context) {
  cuts_.whole = pieces_ = by_bag_.term.bags;
  if (!waits_to_read() || pieces_.num_bags == 0) {
    return;
  }
  // Longer pieces need fewer cursors, so pieces grow once there are enough of them to fill a GPU.
  const int64_t length = larger(chunks_.bag_size, smaller<int64_t>(pieces_.num_ids >> 17, 16));
  cuts_.bits = bit_length(uint64_t(length)) - 1;
  pieces_.num_bags += pieces_.num_ids >> cuts_.bits;
  const auto offsets = context.scratch<int32_t>(pieces_.num_bags + 1);
  by_bag_.memory.push_back(offsets);
  pieces_.offsets = Indices(offsets.get(), pieces_.num_bags + 1);
  write_piece_offsets(context, cuts_, pieces_.offsets);
}

void Route::count_keys(const Context& context, HostReads& reads) {
  cursors_ = zeroed<int64_t>(context, shards_ * units() + 1);
  const Place place{rank_, shards_};
  OwnerSort{chunks_, groups_.live_bags, cursors_.get(), units(), place}.run(context, OnlyCount{});
  OwnerSort{pieces_, nullptr, cursors_.get() + chunks_.num_bags, units(), place}.run(context,
                                                                                     OnlyCount{});
  exclusive_scan(context, cursors_.get(), shards_ * units() + 1);
  bounds_.resize(2 * shards_ + 1);
  bounds_on_device_ = context.scratch<int64_t>(std::ssize(bounds_));
  write_bounds(context, cursors_.get(), shards_, units(), chunks_.num_bags,
               bounds_on_device_.get());
  reads.add(bounds_.data(), bounds_on_device_.get(), std::ssize(bounds_));
}

void Route::take_sizes(const Context& context) {
  std::vector<Firsts> firsts;
  int64_t distinct = 0;
  for (int64_t owner = 0; owner < shards_; ++owner) {
    const int64_t rows = bounds_[2 * owner + 1] - bounds_[2 * owner];
    distinct += rows;
    firsts.push_back({num_keys_, num_queries_, num_queries_ + rows});
    num_queries_ += queries_.emplace_back(rows + by_bag_.term.bags.num_bags);
    num_keys_ += keys_.emplace_back(bounds_[2 * owner + 2] - bounds_[2 * owner]);
  }
  firsts_ = upload(context, firsts);
  groups_.bags.num_bags = groups_.distinct_ids.size = chunks_.num_ids = distinct;
  groups_.live_bags = nullptr;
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
    write_lengths(context, cursors_.get() + chunks_.num_bags, units(), cuts_, bag_answers_,
                  lengths);
  }
  OwnerSort{pieces_, nullptr, cursors_.get() + chunks_.num_bags, units(), {rank_, shards_}}.run(
      context, PlaceKey{keys, firsts_.get(), nullptr});
  place_rows(context, keys);
}

void Route::place_rows(const Context& context, Indices keys) {
  query_of_group_ = context.scratch<int32_t>(chunks_.num_ids);
  OwnerSort{chunks_, nullptr, cursors_.get(), units(), {rank_, shards_}}.run(
      context, PlaceKey{keys, firsts_.get(), query_of_group_.get()});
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
