#include "exchange/key_requests.h"

#include <algorithm>

#include "device/device.h"
#include "launch.h"

namespace tsg {

void number_keys(const Context& context, const HashIndex& index, const KeyColumn& keys,
                 int64_t first, int64_t table, int64_t* ids, int64_t* requests) {
  const auto memory = context.scratch<int64_t>(2 * keys.size);
  int64_t* firsts = memory.get();
  const IndexFacts facts = index.facts;
  // Counts matter only for admission, and for the entries that a full table turns away.
  int64_t* totals =
      facts.min_count > 1 || facts.skips_when_full != 0 ? firsts + keys.size : nullptr;
  find_first_entries(context, keys, nullptr, firsts, totals);
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t key = requests[2 * (first + j)] = keys[j];
    requests[2 * (first + j) + 1] = table << 32 | (totals != nullptr ? totals[j] : 1);
    const int64_t owner = owner_of(key, facts.lines, facts.shards);
    const bool is_padding = facts.has_padding != 0 && key == facts.padding_key;
    ids[keys.position(j)] = is_padding ? kSkippedId : (first + firsts[j]) * facts.shards + owner;
  });
}

void take_requests(const Context& context, int64_t* requests, int64_t size, Indices numbers,
                   bool may_repeat, int64_t* out) {
  for_each(context, size > 0 ? numbers.size : 0, [=] TSG_HOST_DEVICE(int64_t j) {
    int64_t* request = requests + 2 * smaller<uint64_t>(numbers[j], size - 1);
    const int64_t word = atomic_read(request + 1);
    const int64_t uncounted = word & ~KeySlot::kLowHalf;
    const bool claims = may_repeat && word != uncounted;
    out[2 * j] = request[0];
    out[2 * j + 1] = claims ? atomic_replace(request + 1, word, uncounted) : word;
  });
}

namespace {

void find_runs(const Context& context, const int64_t* requests, int64_t size, int64_t* found) {
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t table = requests[2 * j + 1] >> 32;
    if (j == 0 || table != requests[2 * j - 1] >> 32) {
      found[1 + atomic_add(found, 1)] = j << 32 | (table & KeySlot::kLowHalf);
    }
  });
}

}  // namespace

RequestRuns::RequestRuns(const Context& context, const int64_t* requests, int64_t size,
                         HostReads& reads)
    : context_(&context),
      words_(const_cast<int64_t*>(requests), 2 * size),
      found_(context.scratch<int64_t>(size + 1)),
      first_(1 + smaller<int64_t>(size, waits_to_read() ? 4096 : 0)) {
  zero_bytes(context, found_.get(), std::ssize(first_) * int64_t{sizeof(int64_t)});
  find_runs(context, requests, size, found_.get());
  reads.add(first_.data(), found_.get(), std::ssize(first_));
}

std::vector<RequestRun> RequestRuns::list() const {
  const int64_t count = first_[0];
  std::vector<int64_t> found = count < std::ssize(first_)
                                   ? std::vector(first_.begin() + 1, first_.begin() + 1 + count)
                                   : download(*context_, Indices(found_.get() + 1, count));
  std::ranges::sort(found);
  std::vector<RequestRun> runs;
  for (size_t i = 0; i < found.size(); ++i) {
    const int64_t begin = found[i] >> 32;
    const int64_t end = i + 1 < found.size() ? found[i + 1] >> 32 : words_.size / 2;
    runs.push_back({found[i] & KeySlot::kLowHalf, {words_, 2 * begin, end - begin, 2}});
  }
  return runs;
}

void write_reports(const Context& context, const std::vector<ReportSource>& sources, int64_t copies,
                   TableReport* reports) {
  const auto memory = upload(context, sources);
  const ReportSource* on_device = memory.get();
  const int64_t tables = std::ssize(sources);
  for_each(context, copies * tables, [=] TSG_HOST_DEVICE(int64_t i) {
    const ReportSource source = on_device[i % tables];
    const IndexFacts& facts = *source.facts;  // not checked yet, so its arithmetic may wrap
    reports[i] = {int64_t(uint64_t(facts.end) - uint64_t(facts.num_free)), source.entries,
                  source.admits + (facts.skips_when_full != 0 ? 2 : 0)};
  });
}

void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys) {
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t row = rows[2 * j];
    keys.set(j, row < 0 ? kAbsentId : first_keys[requests[2 * j + 1] >> 32] + row);
  });
}

}  // namespace tsg
