// Groups entries by id with a radix sort. Each entry is packed into one word, with the low bits of
// its id above a payload. The id's high bits choose a bucket, and each bucket is then sorted within
// the cache. The payload is the entry's bag, or its position if its weight must be fetched
// afterwards. Where sections are given, they serve as the buckets, which saves the pass that splits
// the entries.
#include "lookup/group_by_id.h"

#include "cpu/isa.h"
#include "cpu/radix.h"
#include "lookup/indexing.h"

namespace tsg {
namespace {

constexpr int64_t kBucketEntries = 4096;
constexpr int kMaxBucketBits = 11;  // more streams of writes than this thrash the cache
constexpr int64_t kStackWords = 8192;

int bits_below(int64_t limit) {
  return bit_length(static_cast<uint64_t>(larger<int64_t>(limit, 1) - 1));
}

struct Packing {
  bool by_position;
  int payload_bits = 0;
  int low_bits = 0;
  int64_t buckets = 1;
  std::span<const Section> sections;

  Packing(const Bags& bags, int64_t num_rows, std::span<const Section> given)
      : by_position(bags.weights != nullptr) {
    if (given.size() <= 2 || bags.padding_id != kNoPadding || !take_sections(given)) {
      choose_buckets(bags, num_rows);
    }
  }

  bool fits_32_bits() const { return low_bits + payload_bits <= 32; }

  // The id and the payload in a bucket's words are stored relative to these two bases.
  int64_t first_id(int64_t bucket) const {
    return sections.empty() ? bucket << low_bits : sections[bucket].first_id;
  }
  int64_t first_payload(int64_t bucket) const {
    if (sections.empty()) {
      return 0;
    }
    return by_position ? sections[bucket].first_entry : sections[bucket].first_bag;
  }

 private:
  bool take_sections(std::span<const Section> given) {
    sections = given;
    buckets = std::ssize(given) - 1;
    for (int64_t i = 0; i < buckets; ++i) {
      low_bits = larger(low_bits, bits_below(first_id(i + 1) - first_id(i)));
      payload_bits = larger(payload_bits, bits_below(first_payload(i + 1) - first_payload(i)));
    }
    return low_bits + payload_bits <= 64;
  }

  void choose_buckets(const Bags& bags, int64_t num_rows) {
    sections = {};
    payload_bits = bits_below(by_position ? bags.num_ids : bags.num_bags);
    const int id_bits = bits_below(num_rows);
    int bucket_bits = smaller(kMaxBucketBits, bits_below(bags.num_ids / kBucketEntries));
    bucket_bits = larger(bucket_bits, id_bits + payload_bits - 64);
    if (id_bits + payload_bits - 32 <= smaller(kMaxBucketBits, bucket_bits + 3)) {
      bucket_bits = larger(bucket_bits, id_bits + payload_bits - 32);  // for words of half the size
    }
    low_bits = larger(0, id_bits - bucket_bits);
    buckets = int64_t{1} << (id_bits - low_bits);
  }
};

// A run of words from one bucket: the unit of work after the split.
struct Piece {
  int64_t bucket;
  int64_t begin;
  int64_t end;
  bool sorted;
  bool continues;  // whether the preceding word belongs to the same bucket
  int64_t first_group;
};

constexpr int64_t kWindow = 1024;

// Writes the payloads of the `count` entries from `begin` on. `count` is at most kWindow.
void list_payloads(const Bags& bags, const Packing& packing, int64_t begin, int64_t count,
                   int32_t* payloads) {
  if (packing.by_position ||
      (!bags.offsets.present() && !bags.bag_of_entry.present() && bags.bag_size == 1)) {
    std::iota(payloads, payloads + count, static_cast<int32_t>(begin));
  } else if (bags.bag_of_entry.present()) {
    bags.bag_of_entry.typed([&](const auto* all) { std::copy_n(all + begin, count, payloads); });
  } else if (!bags.offsets.present()) {
    for (int64_t done = 0, bag = begin / bags.bag_size; done < count; ++bag) {
      const int64_t end = smaller(count, (bag + 1) * bags.bag_size - begin);
      std::fill(payloads + done, payloads + end, static_cast<int32_t>(bag));
      done = end;
    }
  } else {
    // Marks where bags begin, and carries the marks forward: no branch depends on a bag's length.
    std::fill_n(payloads, count, 0);
    int64_t bag = bags.bag_containing(begin);
    payloads[0] = static_cast<int32_t>(bag);
    for (++bag; bags.begin(bag) < begin + count; ++bag) {
      payloads[bags.begin(bag) - begin] = static_cast<int32_t>(bag);
    }
    std::inclusive_scan(payloads, payloads + count, payloads,
                        [](int32_t a, int32_t b) { return larger(a, b); });
  }
}

// Packs the entries [begin, end), which all belong to `bucket`, into words at the same positions.
template <class Word>
void pack_in_place(const Bags& bags, const Packing& packing, int64_t bucket, int64_t begin,
                   int64_t end, Word* words) {
  const int64_t first_id = packing.first_id(bucket);
  const auto first_payload = static_cast<int32_t>(packing.first_payload(bucket));
  bags.ids.typed([&](const auto* ids) {
    vectorized([=]<int>() {
      for (int64_t first = begin; first < end; first += kWindow) {
        const int64_t count = smaller(kWindow, end - first);
        int32_t payloads[kWindow];
        list_payloads(bags, packing, first, count, payloads);
        for (int64_t i = 0; i < count; ++i) {
          words[first + i] = Word(ids[first + i] - first_id) << packing.payload_bits |
                             Word(payloads[i] - first_payload);
        }
      }
    });
  });
}

// Packs the entries into words ordered by bucket, and returns where each bucket starts. Skipped
// entries go to an extra bucket, which the result leaves out.
template <class Word, class Id>
std::vector<int32_t> split_entries(const Context& context, const Bags& bags, const Id* ids,
                                   const Packing& packing, Word* words) {
  const auto item = [ids, packing, padding = bags.padding_id](int64_t j, uint32_t payload) {
    const auto id = static_cast<uint64_t>(ids[j]);
    const uint64_t low = id & ((uint64_t{1} << packing.low_bits) - 1);
    return Item<Word>{ids[j] == padding || ids[j] < 0 ? packing.buckets : id >> packing.low_bits,
                      static_cast<Word>(low << packing.payload_bits | payload)};
  };
  const auto count_range = [&](int64_t begin, int64_t end, int32_t* sizes) {
    vectorized(
        [=]<int>() { count_items(begin, end, [&](int64_t j) { return item(j, 0); }, sizes); });
  };
  const auto place_range = [&](int64_t begin, int64_t end, int32_t* next) {
    vectorized([=]<int>() {
      for (int64_t first = begin; first < end; first += kWindow) {
        const int64_t count = smaller(kWindow, end - first);
        int32_t payloads[kWindow];
        list_payloads(bags, packing, first, count, payloads);
        place_items(0, count, [&](int64_t i) { return item(first + i, payloads[i]); }, next, words);
      }
    });
  };
  auto starts =
      split_into_buckets(context, bags.num_ids, packing.buckets + 1, count_range, place_range);
  starts.pop_back();
  return starts;
}

// Returns where each bucket starts if the entries are already ordered by bucket, and otherwise an
// empty vector.
std::vector<int32_t> natural_starts(const Bags& bags, const Packing& packing) {
  std::vector<int32_t> starts;
  for (const Section& section : packing.sections) {
    starts.push_back(static_cast<int32_t>(section.first_entry));
  }
  if (starts.empty() && packing.buckets == 1 && bags.padding_id == kNoPadding) {  // a small batch
    starts = {0, static_cast<int32_t>(bags.num_ids)};
  }
  return starts;
}

// Cuts the buckets into pieces of work. A bucket that holds more than one thread's share is sorted
// here by all threads, and becomes several pieces. The others are left to a single thread each,
// because a parallel sort costs over twice as much per word.
template <class Word, class Pack>
std::vector<Piece> plan_pieces(const Context& context, const std::vector<int32_t>& starts,
                               int payload_bits, const Pack& pack, Word* words, Word* spare) {
  const int64_t largest = larger(kTaskWork, starts.back() / available_threads(context));
  std::vector<Piece> pieces;
  for (int64_t bucket = 0; bucket + 1 < std::ssize(starts); ++bucket) {
    const int64_t begin = starts[bucket];
    const int64_t end = starts[bucket + 1];
    const bool shared = end - begin > largest;
    if (shared) {
      run_ranges(context, end - begin, end - begin,
                 [&](int64_t from, int64_t to) { pack(bucket, begin + from, begin + to); });
      sort_words_in_parallel(context, words + begin, spare + begin, end - begin, payload_bits);
    }
    const int64_t step = shared ? kTaskWork / 2 : end - begin;
    for (int64_t first = begin; first < end; first += step) {
      pieces.push_back({bucket, first, smaller(end, first + step), shared, first > begin, 0});
    }
  }
  return pieces;
}

template <class Word>
bool opens_group(const Piece& piece, const Word* words, int payload_bits) {
  return !piece.continues || (words[piece.begin] ^ words[piece.begin - 1]) >> payload_bits != 0;
}

template <class Word>
int64_t sort_and_count_groups(const Piece& piece, int payload_bits, Word* words, Word* spare) {
  int64_t groups = 0;
  vectorized([=, &groups]<int>() {
    const int64_t count = piece.end - piece.begin;
    if (!piece.sorted) {
      Word nearby[kStackWords];
      sort_words(words + piece.begin, count <= kStackWords ? nearby : spare + piece.begin, count,
                 payload_bits);
    }
    Word changes = opens_group(piece, words, payload_bits) ? 1 : 0;
    for (int64_t j = piece.begin + 1; j < piece.end; ++j) {
      changes += (words[j] ^ words[j - 1]) >> payload_bits != 0 ? 1 : 0;
    }
    groups = static_cast<int64_t>(changes);
  });
  return groups;
}

template <class Word>
void write_groups(const Piece& piece, const Packing& packing, const Word* words, int32_t* offsets,
                  int64_t* distinct_ids, int64_t groups) {
  vectorized([=]<int>() {
    const int shift = packing.payload_bits;
    int32_t* starts = offsets + piece.first_group;
    int64_t found = 0;
    if (opens_group(piece, words, shift)) {
      starts[found++] = static_cast<int32_t>(piece.begin);
    }
    // A position is written before it is known to open a group: a branch would mispredict.
    for (int64_t j = piece.begin + 1; found < groups; ++j) {
      starts[found] = static_cast<int32_t>(j);
      found += (words[j] ^ words[j - 1]) >> shift != 0 ? 1 : 0;
    }
    const int64_t first_id = packing.first_id(piece.bucket);
    for (int64_t i = 0; i < groups; ++i) {
      distinct_ids[piece.first_group + i] = first_id + int64_t(words[starts[i]] >> shift);
    }
  });
}

template <class Word, class S>
void write_entries(const Piece& piece, const Packing& packing, const Bags& bags, const Word* words,
                   int32_t* sources, S* gains) {
  vectorized([=]<int>() {
    const Word mask = (Word{1} << packing.payload_bits) - 1;
    const auto first = static_cast<int32_t>(packing.first_payload(piece.bucket));
    for (int64_t j = piece.begin; j < piece.end; ++j) {
      sources[j] = first + static_cast<int32_t>(words[j] & mask);
    }
    for (int64_t j = piece.begin; gains != nullptr && j < piece.end; ++j) {
      const int64_t payload = sources[j];
      const int64_t bag = packing.by_position ? bags.bag_of_entry[payload] : payload;
      sources[j] = static_cast<int32_t>(bag);
      gains[j] = bags.weight<S>(payload) * bags.scale<S>(bag);
    }
  });
}

template <class Word>
Groups group_words(const Context& context, const Bags& bags, const Packing& packing, DType dtype) {
  const auto words = context.scratch<Word>(bags.num_ids);
  // The sorts' second buffer. Afterwards it is reused for the groups' sources, and with 64-bit
  // words for their offsets too.
  const auto spare = context.scratch<Word>(bags.num_ids + 1);
  std::vector<int32_t> starts = natural_starts(bags, packing);
  const bool is_split = starts.empty();
  if (is_split) {
    starts = bags.ids.typed(
        [&](const auto* ids) { return split_entries(context, bags, ids, packing, words.get()); });
  }
  const auto pack = [&](int64_t bucket, int64_t begin, int64_t end) {
    if (!is_split) {
      pack_in_place(bags, packing, bucket, begin, end, words.get());
    }
  };
  auto pieces = plan_pieces(context, starts, packing.payload_bits, pack, words.get(), spare.get());
  const int64_t entries = starts.back();
  const auto for_each_piece = [&](const auto& body) {
    run_ranges(context, std::ssize(pieces), entries * 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        body(i, pieces[i]);
      }
    });
  };

  std::vector<int64_t> counts(pieces.size());
  for_each_piece([&](int64_t i, const Piece& piece) {
    if (!piece.sorted) {
      pack(piece.bucket, piece.begin, piece.end);
    }
    counts[i] = sort_and_count_groups(piece, packing.payload_bits, words.get(), spare.get());
  });
  int64_t total = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i].first_group = std::exchange(total, total + counts[i]);
  }

  auto* sources = reinterpret_cast<int32_t*>(spare.get());
  const auto offsets = sizeof(Word) > sizeof(int32_t) ? Scratch<int32_t>(spare, sources + entries)
                                                      : context.scratch<int32_t>(total + 1);
  const auto distinct_ids = context.scratch<int64_t>(total);
  const auto gains = bags.has_gains() ? context.allocate(entries, sum_bytes(dtype)) : nullptr;
  offsets[total] = static_cast<int32_t>(entries);
  for_each_piece([&](int64_t i, const Piece& piece) {
    write_groups(piece, packing, words.get(), offsets.get(), distinct_ids.get(), counts[i]);
    with_sum_type(dtype, [&]<class S>() {
      write_entries(piece, packing, bags, words.get(), sources, static_cast<S*>(gains.get()));
    });
  });

  Groups groups;
  groups.bags.num_bags = total;
  groups.bags.num_ids = entries;
  groups.bags.ids = Indices(sources, entries);
  groups.bags.offsets = Indices(offsets.get(), total + 1);
  groups.bags.weights = gains.get();
  groups.distinct_ids = Indices(distinct_ids.get(), total);
  groups.memory = {spare, offsets, distinct_ids, gains};
  return groups;
}

}  // namespace

Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype,
                   std::span<const Section> sections) {
  const Packing packing(bags, num_rows, sections);
  Bags located = bags;
  Scratch<int32_t> bag_of_entry;
  if (packing.by_position && !bags.bag_of_entry.present()) {
    bag_of_entry = context.scratch<int32_t>(bags.num_ids);
    located.bag_of_entry = Indices(bag_of_entry.get(), bags.num_ids);
    bag_of_each_entry(context, bags, located.bag_of_entry);
  }
  return packing.fits_32_bits() ? group_words<uint32_t>(context, located, packing, dtype)
                                : group_words<uint64_t>(context, located, packing, dtype);
}

}  // namespace tsg
