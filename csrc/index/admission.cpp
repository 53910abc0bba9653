#include "index/admission.h"

#include <algorithm>

#include "core/error.h"
#include "device/block_copy.h"
#include "device/device.h"
#include "index/new_rows.h"
#include "launch.h"

namespace tsg {
namespace {

// Some of `size` things. `marks()` is filled with 1 for those that stay, and 0 for the others.
class Selection {
 public:
  Selection(const Context& context, int64_t size)
      : context_(&context), size_(size), before_(context.scratch<int64_t>(size + 1)) {}

  int64_t* marks() const { return before_.get(); }

  // Turns each mark into the number of those before it.
  void number() const {
    zero_bytes(*context_, marks() + size_, sizeof(int64_t));
    exclusive_scan(*context_, marks(), size_ + 1);
  }

  // After `number`. On CUDA this waits for the stream.
  int64_t count() const { return read_value(*context_, marks() + size_); }

  Scratch<int64_t> take(const int64_t* values, int64_t count) const {
    const auto memory = context_->scratch<int64_t>(count);
    int64_t* kept = memory.get();
    const int64_t* before = marks();
    for_each(*context_, size_, [=] TSG_HOST_DEVICE(int64_t i) {
      if (before[i + 1] > before[i]) {
        kept[before[i]] = values[i];
      }
    });
    return memory;
  }

 private:
  const Context* context_;
  int64_t size_;
  Scratch<int64_t> before_;
};

// `counts` may be null.
void list_absent(const Context& context, const KeyRequest& request, int64_t* keys, int32_t** rows,
                 int64_t* counts) {
  const Selection absent(context, request.keys.size);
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

void mark_keys_below(const Context& context, const int64_t* keys, int64_t size, int64_t limit,
                     int64_t* marks) {
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) { marks[i] = keys[i] < limit ? 1 : 0; });
}

// The lowest free rows go first. A free row that is out of range counts as the last row.
void choose_rows(const Context& context, const HashIndex& index, const int64_t* keys, int64_t size,
                 KeySlot* added) {
  const int64_t* free_rows = index.free_rows();
  const IndexFacts facts = index.facts;
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) {
    const int64_t left = facts.num_free - i;
    const auto row = static_cast<uint64_t>(left > 0 ? free_rows[left - 1] : facts.end - left);
    added[i] = KeySlot::of(keys[i], int64_t(smaller<uint64_t>(row, facts.max_rows - 1)), facts.now);
  });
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
      counts_of_absent_(zeroed<int64_t>(context, std::ssize(requests) + std::ssize(tables))) {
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

// Those that have absent keys to admit. The bodies scan and read, which a GPU's jobs may not.
template <class Body>
void Admission::for_each_table(const Body& body) {
  std::vector<int64_t> busy;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    if (tables_[t].admits && newcomers_[t].absent > 0) {
      busy.push_back(t);
    }
  }
  if (waits_to_read() || busy.empty()) {
    std::ranges::for_each(busy, body);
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
  absent_ = download(*context_, Indices(counts_of_absent_.get(), count));
  for (int64_t i = 0; i < count; ++i) {
    Newcomers& own = newcomers_[requests_[i].table];
    own.still_absent = own.absent += absent_[i];
  }
}

void Admission::find_newcomers(int64_t table) {
  const Context& context = *context_;
  const IndexFacts& facts = tables_[table].index.facts;
  Newcomers& own = newcomers_[table];
  const bool has_counts = requests_[own.requests[0]].counts != nullptr;
  const bool may_skip = facts.skips_when_full != 0 && own.absent > room_in(table);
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
  const Selection distinct(context, own.absent);
  find_first_entries(context, KeyColumn::all_of({own.absent_keys.get(), own.absent}), counts.get(),
                     distinct.marks(), totals.get());
  mark_first_entries(context, distinct.marks(), own.absent);
  distinct.number();
  own.size = distinct.count();
  own.keys = distinct.take(own.absent_keys.get(), own.size);
  own.counts = totals ? distinct.take(totals.get(), own.size) : nullptr;
  if (facts.min_count > 1) {
    const Selection frequent(context, own.size);
    own.counts_before =
        own.may_be_undone ? context.scratch<int64_t>(own.size * kCountersPerKey) : nullptr;
    own.counted = own.keys;
    own.num_counted = own.size;
    count_keys(context, counters_of(tables_[table]), own.keys.get(), own.counts.get(), own.size,
               frequent.marks(), own.counts_before.get());
    frequent.number();
    own.size = frequent.count();
    own.keys = frequent.take(own.keys.get(), own.size);
    own.counts = frequent.take(own.counts.get(), own.size);
  }
}

// The numerically smallest keys get the free rows, whatever the order of the batch.
void Admission::leave_out_largest(int64_t table) {
  const Context& context = *context_;
  Newcomers& own = newcomers_[table];
  const int64_t room = room_in(table);
  const std::vector<int64_t> keys = download(context, Indices(own.keys.get(), own.size));
  const std::vector<int64_t> counts = download(context, Indices(own.counts.get(), own.size));
  std::vector<int64_t> ordered = keys;
  std::ranges::nth_element(ordered, ordered.begin() + room);
  for (int64_t i = 0; i < own.size; ++i) {
    own.refused += keys[i] >= ordered[room] ? counts[i] : 0;
  }
  const Selection fitting(context, own.size);
  mark_keys_below(context, own.keys.get(), own.size, ordered[room], fitting.marks());
  fitting.number();
  own.keys = fitting.take(own.keys.get(), own.size = room);
}

void Admission::undo() {
  for (int64_t i = 0; i < std::ssize(requests_); ++i) {
    if (seen_before_[i]) {
      restore_times(*context_, probe_for(i), requests_[i].keys, requests_[i].rows);
    }
  }
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    if (const Newcomers& own = newcomers_[t]; own.counts_before) {
      restore_counts(*context_, counters_of(tables_[t]), own.counted.get(), own.num_counted,
                     own.counts_before.get());
    }
  }
}

void Admission::commit() {
  const Context& context = *context_;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    const IndexFacts& facts = tables_[t].index.facts;
    if (facts.skips_when_full == 0 && newcomers_[t].size > room_in(t)) {
      undo();
      throw std::runtime_error(join(
          "a hash table is full: ", newcomers_[t].size, " new key(s) need a row, but max_rows is ",
          facts.max_rows, ", of which ", room_in(t),
          " are free. Call evict, or raise max_rows or min_count, or pass when_full='skip' "
          "to leave such keys untrained"));
    }
  }
  for_each_table([&](int64_t t) {  // all memory is taken before any key gets a row
    Newcomers& own = newcomers_[t];
    const IndexFacts& facts = tables_[t].index.facts;
    if (own.size > room_in(t)) {
      leave_out_largest(t);
    }
    const bool grows = slots_for(facts.end - facts.num_free + own.size) > facts.num_slots;
    own.old_slots = grows ? context.scratch<KeySlot>(facts.num_slots) : nullptr;
    own.added = context.scratch<KeySlot>(own.size);
    own.found_rows = context.scratch<int32_t>(own.size > 0 ? own.absent : 0);
  });
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    tables_[t].index.facts.now += tables_[t].admits ? 1 : 0;
    tables_[t].index.facts.refused += newcomers_[t].refused;
  }
  for_each_table([&](int64_t table) { give_rows(table); });
  for_each_part(context, std::ssize(tables_), [&](int64_t t) {
    if (tables_[t].admits) {
      tables_[t].index.write_facts(context);
    }
  });
}

void Admission::give_rows(int64_t t) {
  const Context& context = *context_;
  Newcomers& own = newcomers_[t];
  HashTable& table = tables_[t];
  IndexFacts& facts = table.index.facts;
  if (own.size == 0) {
    return;
  }
  if (own.old_slots) {
    const int64_t count = facts.num_slots;
    copy_blocks(context, {{own.old_slots.get(), table.index.slots().slots, 2 * count}},
                sizeof(int64_t));
    table.index.clear_slots(context, facts.end - facts.num_free + own.size);
    insert_keys(context, table.index.slots(), own.old_slots.get(), count);
  }
  KeySlot* added = own.added.get();
  choose_rows(context, table.index, own.keys.get(), own.size, added);
  draw_rows(context, table.weight, added, own.size, facts.seed, facts.init_std);
  for (const HashTable::State& state : table.state) {
    fill_rows(context, state.rows, added, own.size, state.initial);
  }
  insert_keys(context, table.index.slots(), added, own.size);
  facts.end += larger<int64_t>(0, own.size - facts.num_free);
  facts.num_free = larger<int64_t>(0, facts.num_free - own.size);
  int64_t* absent = counts_of_absent_.get() + std::ssize(requests_) + t;
  find_rows(context, {table.index.slots(), facts.max_rows, std::nullopt},
            KeyColumn::all_of({own.absent_keys.get(), own.absent}), own.found_rows.get(), absent);
  deliver_rows(context, own.found_rows.get(), own.absent_rows.get(), own.absent);
  own.still_absent = read_value(context, absent);
}

}  // namespace tsg
