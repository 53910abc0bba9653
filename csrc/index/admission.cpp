#include "index/admission.h"

#include <algorithm>
#include <utility>

#include "device/device.h"
#include "device/faults.h"
#include "index/new_rows.h"
#include "launch.h"

namespace tsg {
namespace {

// Lists the request's entries that have no row: each one's key, the address to which its row goes,
// and, unless `counts` is null, its count.
void list_absent(const Context& context, const KeyRequest& request, int64_t* keys, int32_t** rows,
                 int64_t* counts) {
  Selection absent(context, request.keys.size);
  int64_t* before = absent.marks();
  for_each(context, request.keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    before[j] = request.rows[request.keys.position(j)] == kAbsentId ? 1 : 0;
  });
  absent.number();
  for_each(context, request.keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    if (before[j + 1] > before[j]) {
      keys[before[j]] = request.keys[j];
      rows[before[j]] = request.rows + request.keys.position(j);
      if (counts != nullptr) {
        counts[before[j]] = request.counts[request.keys.position(j)] & KeySlot::kLowHalf;
      }
    }
  });
}

void mark_first_entries(const Context& context, int64_t* firsts, int64_t size) {
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t j) { firsts[j] = firsts[j] == j ? 1 : 0; });
}

// Maps keys to unsigned numbers, preserving their order.
TSG_HOST_DEVICE uint64_t rank_of(int64_t key) {
  return uint64_t(key) ^ uint64_t { 1 } << 63;
}

// Marks the `room` smallest of the `*count` keys, and adds the other keys' counts to `*refused`. A
// table fills up in few steps, so a single team is enough to find the threshold, bit by bit.
void mark_smallest(const Context& context, const int64_t* keys, const int64_t* counts,
                   const int64_t* count, int64_t bound, int64_t room, int64_t* marks,
                   int64_t* refused) {
  const auto memory = context.scratch<uint64_t>(1);
  uint64_t* first_out = memory.get();
  for_each_row(context, 1, 0, [=] TSG_HOST_DEVICE(int64_t /*only*/, Team team) {
    uint64_t limit = 0;
    for (int bit = room > 0 && *count > room ? 63 : -1; bit >= 0; --bit) {
      const uint64_t higher = limit | uint64_t{1} << bit;
      const uint64_t below =
          team.wrapping_sum(*count, [&](int64_t i) { return rank_of(keys[i]) < higher ? 1 : 0; });
      limit = int64_t(below) <= room ? higher : limit;
    }
    if (team.leads()) {
      *first_out = limit;
    }
  });
  for_each(context, bound, [=] TSG_HOST_DEVICE(int64_t i) {
    marks[i] = i < *count && (*count <= room || rank_of(keys[i]) < *first_out) ? 1 : 0;
    if (i < *count && marks[i] == 0) {
      atomic_add(refused, counts[i]);
    }
  });
}

void record_if_full(const Context& context, const int64_t* count, int64_t room,
                    const Matrix& weight, int64_t* is_refused, Fault* fault) {
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    if (*count <= room) {
      return;
    }
    atomic_write(is_refused, 1);
    if (atomic_add(&fault->claims, 1) == 0) {
      fault->first.table = weight.data;
      fault->first.demand = Demand::kRoom;
      fault->first.value = *count;
      fault->first.limit = weight.rows;
      fault->first.previous = room;
    }
  });
}

// How many keys get rows: `*count`, or none if the call is refused. Either pointer may be null.
struct Granted {
  const int64_t* count;
  const int64_t* is_refused;

  TSG_HOST_DEVICE bool stands() const { return is_refused == nullptr || *is_refused == 0; }
  TSG_HOST_DEVICE int64_t keys() const { return count != nullptr && stands() ? *count : 0; }
};

// Fills `added` with the granted keys and their rows, taking the lowest free rows first. A damaged
// entry of the free list is clamped to the last row. The rest of the `size` slots are left free.
void choose_rows(const Context& context, const HashIndex& index, const int64_t* keys,
                 Granted granted, int64_t size, KeySlot* added) {
  const int64_t* free_rows = index.free_rows();
  const int64_t num_free = index.facts.num_free;
  const int64_t end = index.facts.end;
  const int64_t last_row = index.facts.max_rows - 1;
  const int64_t now = index.facts.now + 1;
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) {
    const int64_t left = num_free - i;
    const auto row = static_cast<uint64_t>(left > 0 ? free_rows[left - 1] : end - left);
    added[i] = i < granted.keys()
                   ? KeySlot::of(keys[i], int64_t(smaller<uint64_t>(row, last_row)), now)
                   : KeySlot{0, 0};
  });
}

// Writes what a training lookup has changed into the index's facts. `more_refused` may be null.
void advance_facts(const Context& context, const HashIndex& index, Granted granted, int64_t refused,
                   const int64_t* more_refused) {
  auto* facts = reinterpret_cast<IndexFacts*>(index.words);
  const int64_t num_slots = index.facts.num_slots;
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    facts->num_slots = num_slots;
    if (granted.stands()) {
      facts->now += 1;
      facts->refused += refused + (more_refused != nullptr ? *more_refused : 0);
      facts->end += larger<int64_t>(0, granted.keys() - facts->num_free);
      facts->num_free = larger<int64_t>(0, facts->num_free - granted.keys());
    }
  });
}

void copy_slots(const Context& context, const KeySlot* from, int64_t count, KeySlot* to) {
  for_each(context, count, [=] TSG_HOST_DEVICE(int64_t i) { to[i] = from[i]; });
}

void deliver_rows(const Context& context, const int32_t* found, int32_t* const* targets,
                  int64_t size) {
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) { *targets[i] = found[i]; });
}

Counters counters_of(const HashTable& table) {
  const IndexFacts& facts = table.index.facts;
  return {table.counters, facts.lines, facts.shards, facts.min_count};
}

}  // namespace

Admission::Admission(const Context& context, std::span<HashTable> tables,
                     std::span<const KeyRequest> requests, bool is_trial)
    : context_(&context),
      tables_(tables),
      requests_(requests),
      newcomers_(tables.size()),
      seen_before_(requests.size()),
      counts_of_absent_(zeroed<int64_t>(context, std::ssize(requests))) {
  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    newcomers_[requests[i].table].requests.push_back(i);
    newcomers_[requests[i].table].entries += requests[i].keys.size;
  }
  bool may_be_undone = is_trial;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    HashTable& table = tables[t];
    table.admits &= !newcomers_[t].requests.empty();
    may_be_undone |= table.admits && table.index.facts.skips_when_full == 0 &&
                     newcomers_[t].entries > room_in(t);
    if (table.admits && table.index.facts.now == kLastTime) {
      table.index.turn_clock_back(context);
    }
  }
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    newcomers_[t].may_be_undone = may_be_undone && tables[t].admits;
  }
  probe();
  for_each_table([&](int64_t table) { find_newcomers(table); });
}

Probe Admission::probe_for(int64_t request) const {
  const HashTable& table = tables_[requests_[request].table];
  const HashIndex& index = table.index;
  return {index.slots(), index.facts.max_rows, index.padding_key(),
          table.admits ? index.facts.now + 1 : 0, seen_before_[request].get()};
}

int64_t Admission::room_in(int64_t table) const {
  return smaller(tables_[table].index.facts.room(), tables_[table].quota);
}

// Runs `body` as a job for each table that trains and has keys without a row.
template <class Body>
void Admission::for_each_table(const Body& body) {
  std::vector<int64_t> busy;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    if (tables_[t].admits && newcomers_[t].absent > 0) {
      busy.push_back(t);
    }
  }
  if (busy.empty()) {
    return;
  }
  const auto work = [&](int64_t i) {
    return newcomers_[busy[i]].entries + 4 * kProbeWork * newcomers_[busy[i]].absent;
  };
  for_each_job(*context_, std::ssize(busy), work, [&](int64_t i) { body(busy[i]); });
}

void Admission::probe() {
  const int64_t count = std::ssize(requests_);
  int64_t logged = 0;
  for (const KeyRequest& request : requests_) {
    logged += newcomers_[request.table].may_be_undone ? request.keys.size : 0;
  }
  const auto log = context_->scratch<int32_t>(logged);
  for (int64_t i = 0, next = 0; i < count; ++i) {
    if (newcomers_[requests_[i].table].may_be_undone) {
      seen_before_[i] = Scratch<int32_t>(log, log.get() + next);
      next += requests_[i].keys.size;
    }
  }
  for_each_job(
      *context_, count, [&](int64_t i) { return requests_[i].keys.size * kProbeWork; },
      [&](int64_t i) {
        find_rows(*context_, probe_for(i), requests_[i].keys, requests_[i].rows,
                  counts_of_absent_.get() + i);
      });
  absent_.resize(count);
  if (std::ranges::any_of(requests_, [](const KeyRequest& each) { return !each.absent; })) {
    copy_to_host(*context_, absent_.data(), counts_of_absent_.get(),
                 count * int64_t{sizeof(int64_t)});
  }
  for (int64_t i = 0; i < count; ++i) {
    absent_[i] = requests_[i].absent.value_or(absent_[i]);
    newcomers_[requests_[i].table].absent += absent_[i];
  }
}

void Admission::find_newcomers(int64_t table) {
  const Context& context = *context_;
  const IndexFacts& facts = tables_[table].index.facts;
  Newcomers& own = newcomers_[table];
  const bool has_counts = requests_[own.requests[0]].counts != nullptr;
  const bool may_skip = facts.skips_when_full != 0 && own.absent > room_in(table);
  own.may_be_left_out = may_skip;
  if (may_skip && room_in(table) == 0 && facts.min_count == 1 && !has_counts) {
    own.refused = own.absent;
    return;
  }
  own.absent_keys = context.scratch<int64_t>(own.absent);
  own.absent_rows = context.scratch<int32_t*>(own.absent);
  const auto counts = has_counts ? context.scratch<int64_t>(own.absent) : nullptr;
  int64_t listed = 0;
  for (const int64_t i : own.requests) {
    if (absent_[i] > 0) {
      list_absent(context, requests_[i], own.absent_keys.get() + listed,
                  own.absent_rows.get() + listed, has_counts ? counts.get() + listed : nullptr);
      listed += absent_[i];
    }
  }
  const auto totals =
      facts.min_count > 1 || may_skip ? context.scratch<int64_t>(own.absent) : nullptr;
  Selection& chosen = own.chosen = Selection(context, own.absent);
  find_first_entries(context, KeyColumn::all_of({own.absent_keys.get(), own.absent}), counts.get(),
                     chosen.marks(), totals.get());
  mark_first_entries(context, chosen.marks(), own.absent);
  chosen.number();
  own.size = chosen.bound();
  own.keys = chosen.take(own.absent_keys.get());
  own.counts = totals ? chosen.take(totals.get()) : nullptr;
  if (facts.min_count > 1) {
    chosen = Selection(context, own.size);
    own.counts_before =
        own.may_be_undone ? context.scratch<int64_t>(own.size * kCountersPerKey) : nullptr;
    own.counted = own.keys;
    own.num_counted = own.size;
    count_keys(context, counters_of(tables_[table]), own.keys.get(), own.counts.get(), own.size,
               chosen.marks(), own.counts_before.get());
    chosen.number();
    own.size = chosen.bound();
    own.keys = chosen.take(own.keys.get());
    own.counts = chosen.take(own.counts.get());
  }
}

Indices Admission::new_keys(int64_t table) const {
  const Newcomers& own = newcomers_[table];
  return {own.keys.get(), own.size > 0 ? read_value(*context_, own.chosen.count()) : 0};
}

bool Admission::is_complete(int64_t table) const {
  const Newcomers& own = newcomers_[table];
  const IndexFacts& facts = tables_[table].index.facts;
  const bool admits_all = tables_[table].admits && facts.min_count == 1 && !own.may_be_left_out &&
                          is_refused_ == nullptr;
  return (own.absent == 0 || admits_all) && facts.has_padding == 0;
}

// The numerically smallest keys get the free rows, whatever the order of the batch.
void Admission::leave_out_largest(int64_t table) {
  Newcomers& own = newcomers_[table];
  Selection fitting(*context_, own.size);
  own.more_refused = zeroed<int64_t>(*context_, 1);
  mark_smallest(*context_, own.keys.get(), own.counts.get(), own.chosen.count(), own.size,
                room_in(table), fitting.marks(), own.more_refused.get());
  fitting.number();
  own.wanting_keys = std::exchange(own.keys, fitting.take(own.keys.get()));
  own.wanting = std::exchange(own.chosen, fitting);
}

void Admission::restore(const int64_t* only_if) {
  for_each_part(*context_, std::ssize(requests_), [&](int64_t i) {
    if (seen_before_[i]) {
      restore_times(*context_, probe_for(i), requests_[i].keys, requests_[i].rows, only_if);
    }
  });
  for_each_part(*context_, std::ssize(tables_), [&](int64_t t) {
    if (const Newcomers& own = newcomers_[t]; own.counts_before) {
      restore_counts(*context_, counters_of(tables_[t]), own.counted.get(), own.num_counted,
                     own.counts_before.get(), only_if);
    }
  });
}

void Admission::undo_if_full(bool may_defer) {
  std::vector<int64_t> tight;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    if (tables_[t].index.facts.skips_when_full == 0 && newcomers_[t].size > room_in(t)) {
      tight.push_back(t);
    }
  }
  if (tight.empty()) {
    return;
  }
  FaultLog log(*context_, may_defer);
  is_refused_ = zeroed<int64_t>(*context_, 1);
  for_each_part(*context_, std::ssize(tight), [&](int64_t i) {
    record_if_full(*context_, newcomers_[tight[i]].chosen.count(), room_in(tight[i]),
                   tables_[tight[i]].weight, is_refused_.get(), log.record());
  });
  restore(is_refused_.get());
  log.raise();
}

void Admission::commit(bool may_defer) {
  const Context& context = *context_;
  undo_if_full(may_defer);
  for_each_table([&](int64_t t) {  // all memory is taken before any key gets a row
    Newcomers& own = newcomers_[t];
    const IndexFacts& facts = tables_[t].index.facts;
    if (own.size > room_in(t) && facts.skips_when_full != 0) {
      leave_out_largest(t);
    }
    own.size = smaller(own.size, room_in(t));
    const bool grows = slots_for(facts.end - facts.num_free + own.size) > facts.num_slots;
    own.old_slots = grows ? context.scratch<KeySlot>(facts.num_slots) : nullptr;
    own.added = context.scratch<KeySlot>(own.size);
    own.found_rows = context.scratch<int32_t>(own.size > 0 ? own.absent : 0);
  });
  for_each_table([&](int64_t table) { give_rows(table); });
  for_each_part(context, std::ssize(tables_), [&](int64_t t) {
    if (const Newcomers& own = newcomers_[t]; tables_[t].admits) {
      const Granted granted{own.size > 0 ? own.chosen.count() : nullptr, is_refused_.get()};
      advance_facts(context, tables_[t].index, granted, own.refused, own.more_refused.get());
    }
  });
}

void Admission::give_rows(int64_t t) {
  const Context& context = *context_;
  Newcomers& own = newcomers_[t];
  HashTable& table = tables_[t];
  const IndexFacts& facts = table.index.facts;
  if (own.size == 0) {
    return;
  }
  if (own.old_slots) {
    const int64_t count = facts.num_slots;
    copy_slots(context, table.index.slots().slots, count, own.old_slots.get());
    table.index.clear_slots(context, facts.end - facts.num_free + own.size);
    insert_keys(context, table.index.slots(), own.old_slots.get(), count);
  }
  KeySlot* added = own.added.get();
  choose_rows(context, table.index, own.keys.get(), {own.chosen.count(), is_refused_.get()},
              own.size, added);
  draw_rows(context, table.weight, added, own.size, facts.seed, facts.init_std);
  for (const HashTable::State& state : table.state) {
    fill_rows(context, state.rows, added, own.size, state.initial);
  }
  insert_keys(context, table.index.slots(), added, own.size);
  int64_t* unread = counts_of_absent_.get() + own.requests[0];
  find_rows(context, {table.index.slots(), facts.max_rows, std::nullopt},
            KeyColumn::all_of({own.absent_keys.get(), own.absent}), own.found_rows.get(), unread);
  deliver_rows(context, own.found_rows.get(), own.absent_rows.get(), own.absent);
}

}  // namespace tsg
