// Feeds arbitrary CSR partitions, offsets and row splits to our decoders. Whatever they accept is
// then used, in buffers of the exact size, and compared with a plain reading of the same input.
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <vector>

#include "csr/csr_decode.h"
#include "device/checks.h"
#include "fuzz.h"
#include "lookup/products.h"
#include "ragged/ragged_layout.h"

namespace {

using namespace tsg;
using namespace tsg::fuzz;

Matrix column(Floats& values) {
  return {values.data(), DType::kFloat32, 4, std::ssize(values), 1, 1, 1};
}

Floats counting(int64_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 1.0F);
  return values;
}

template <class Action>
bool accepted(const Action& action) {
  try {
    action();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  } catch (const std::out_of_range&) {
    return false;
  }
}

bool are_offsets(const Numbers& offsets, int64_t total, bool include_last_offset) {
  if (offsets.empty()) {
    return !include_last_offset && total == 0;
  }
  return offsets[0] == 0 && std::is_sorted(offsets.begin(), offsets.end()) &&
         (include_last_offset ? offsets.back() == total : offsets.back() <= total);
}

bool are_below(const Numbers& values, int64_t limit) {
  return std::all_of(values.begin(), values.end(), [&](int64_t v) { return v >= 0 && v < limit; });
}

// Both products, against the entries (bag, id) taken one by one. The sums are exact in float.
void check_products(const Bags& for_lookup, const Bags& for_gradient, int64_t rows,
                    const std::multimap<int64_t, int64_t>& entries) {
  const int64_t bags = for_lookup.num_bags;
  Floats table = counting(rows), grad = counting(bags);
  Floats out(bags), want_out(bags), dense(rows), want_dense(rows);
  for (const auto& [bag, id] : entries) {
    want_out.at(bag) += table.at(id);
    want_dense.at(id) += grad.at(bag);
  }
  Lookup(kContext, column(table), for_lookup).write(column(out));
  RowGradient(kContext, column(grad), for_gradient, rows).write_dense(column(dense));
  expect(out == want_out && dense == want_dense);
}

void fuzz_offsets(Input& input) {
  const int64_t rows = input.below(250);
  const bool include_last_offset = input.below(2) == 0;
  Numbers ids, offsets;
  Bags bags;
  bags.offsets = input.vector(input.below(12), offsets);
  bags.ids = input.vector(input.below(64), ids);
  bags.num_ids = bags.ids.size;
  bags.num_bags = bags.offsets.size - (include_last_offset ? 1 : 0);
  bags.padding_id = input.below(3) - 1;
  const bool valid = accepted([&] {
    Checks checks(kContext);
    const Bags& checked = checks.bag_offsets("offsets", bags, include_last_offset);
    checks.in_range("ids", bags.ids, rows, "rows");
    checks.run();
    bags = checked;
  });
  expect(valid ==
         (are_offsets(offsets, bags.num_ids, include_last_offset) && are_below(ids, rows)));
  if (!valid) {
    return;
  }
  std::multimap<int64_t, int64_t> entries;
  for (int64_t j = 0; j < bags.num_ids; ++j) {
    if (ids[j] != bags.padding_id) {
      entries.emplace(std::upper_bound(offsets.begin(), offsets.end(), j) - offsets.begin() - 1,
                      ids[j]);
    }
  }
  check_products(bags, bags, rows, entries);
}

void fuzz_row_splits(Input& input) {
  const int64_t total = input.below(64), length = input.below(16);
  Numbers seen;
  const Indices splits = input.vector(input.below(12), seen);
  Numbers lengths(larger<int64_t>(splits.size - 1, 0));
  const bool valid = accepted([&] {
    Checks checks(kContext);
    checks.offsets("row_splits", splits, total, "values", /*include_last_offset=*/true);
    row_lengths(kContext, splits, lengths.data());
    checks.in_range("row_lengths", Indices(lengths.data(), std::ssize(lengths)), length + 1,
                    "lengths");
    checks.run();
  });
  expect(valid == (are_offsets(seen, total, true) && are_below(lengths, length + 1)));
  if (!valid) {
    return;
  }
  Floats values = counting(total), padded(lengths.size() * length), back(total);
  pad_rows(kContext, column(values), splits, {length}, nullptr, column(padded));
  unpad_rows(kContext, column(padded), splits, {length}, column(back));
  expect(back == values &&
         std::ssize(padded) - std::count(padded.begin(), padded.end(), 0.0F) == total);
}

void fuzz_csr(Input& input) {
  const int64_t replicas = input.below(4), cores = input.below(4), minibatches = input.below(3);
  const int64_t samples = input.below(250), rows = input.below(250);
  Numbers pointers, sample_ids, tokens;
  Floats ones(input.below(64), 1.0F);
  const CsrInput csr{input.vector(input.below(100), pointers),
                     input.vector(input.below(64), sample_ids),
                     input.vector(input.below(64), tokens),
                     ones.data(),
                     std::ssize(ones),
                     DType::kFloat32};
  CsrEntries decoded;
  if (!accepted([&] {
        decoded = decode_csr(kContext, csr, {replicas, cores, minibatches}, samples, rows);
      })) {
    return;
  }
  std::multimap<int64_t, int64_t> entries;
  const int64_t shards = replicas * cores;
  for (int64_t partition = 0, j = 0; partition < cores * minibatches * shards;
       ++partition, j = align_csr(j)) {
    const int64_t block = partition / shards, shard = partition % shards;
    for (; j < pointers.at(block * align_csr(shards) + shard); ++j) {
      entries.emplace(block / minibatches * (samples / cores) + sample_ids.at(j),
                      shard * (rows / cores) + tokens.at(j));
    }
  }
  expect(std::ssize(entries) == decoded.bags.num_ids);
  Numbers ids(entries.size()), offsets(samples + 1);
  Floats gains(entries.size());
  Bags ordered = decoded.bags;
  ordered.bag_of_entry = {};
  ordered.ids = Indices(ids.data(), std::ssize(ids));
  ordered.offsets = Indices(offsets.data(), samples + 1);
  ordered.weights = gains.data();
  order_by_sample(kContext, decoded.bags, DType::kFloat32, ordered.ids, ordered.offsets,
                  gains.data());
  check_products(ordered, decoded.bags, replicas * rows, entries);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Input input(data, size);
  constexpr void (*kTargets[])(Input&) = {fuzz_offsets, fuzz_row_splits, fuzz_csr,    fuzz_lines,
                                          fuzz_number,  fuzz_time,       fuzz_encoder};
  kTargets[input.below(std::size(kTargets))](input);
  return 0;
}

#ifdef REPLAY
int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    expect(file.is_open());
    const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
}
#endif
