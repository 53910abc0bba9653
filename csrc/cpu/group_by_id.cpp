// Each entry becomes one word: the low bits of its id above a payload. The id's high bits choose
// a bucket, and each bucket is then sorted within the cache. The payload is the entry's bag, or
// its position if it has a weight to find again.
#include "kernels/group_by_id.h"

#include "cpu/isa.h"
#include "cpu/radix.h"
#include "kernels/indexing.h"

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
  int payload_bits;
  int low_bits;
  int64_t buckets;

  Packing(const Bags& bags, int64_t num_rows) : by_position(bags.weights != nullptr) {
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

  bool fits_32_bits() const { return low_bits + payload_bits <= 32; }
};

// A run of words from one bucket: the unit of work after the split.
struct Piece {
  int64_t bucket;
  int64_t begin;
  int64_t end;
  bool sorted;
  bool continues;  // whether the word before it is of the same bucket
  int64_t first_group;
};

constexpr int64_t kWindow = 1024;

// The payloads of the entries from `begin`, of which there are at most kWindow.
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

// Padding goes to one more bucket, which is then left out.
template <class Word, class Id>
std::vector<int32_t> split_entries(const Context& context, const Bags& bags, const Id* ids,
                                   const Packing& packing, Word* words) {
  const auto item = [ids, packing, padding = bags.padding_id](int64_t j, uint32_t payload) {
    const auto id = static_cast<uint64_t>(ids[j]);
    const uint64_t low = id & ((uint64_t{1} << packing.low_bits) - 1);
    return Item<Word>{ids[j] == padding ? packing.buckets : id >> packing.low_bits,
                      static_cast<Word>(low << packing.payload_bits | payload)};
  };
  const auto count_range = [&](int64_t begin, int64_t end, int32_t* sizes) {
    vectorized(
        [=]<int>() { count_items(begin, end, [&](int64_t j) { return item(j, 0); }, sizes); });
  };
  // Calls `body(first, count, payloads)` on windows that cover the range.
  const auto for_each_window = [&](int64_t begin, int64_t end, const auto& body) {
    vectorized([=]<int>() {
      for (int64_t first = begin; first < end; first += kWindow) {
        const int64_t count = smaller(kWindow, end - first);
        int32_t payloads[kWindow];
        list_payloads(bags, packing, first, count, payloads);
        body(first, count, payloads);
      }
    });
  };
  if (packing.buckets == 1 && bags.padding_id == kNoPadding) {  // as in a small batch
    run_ranges(context, bags.num_ids, bags.num_ids, [&](int64_t begin, int64_t end) {
      for_each_window(begin, end, [=](int64_t first, int64_t count, const int32_t* payloads) {
        for (int64_t i = 0; i < count; ++i) {
          words[first + i] = item(first + i, payloads[i]).word;
        }
      });
    });
    return {0, static_cast<int32_t>(bags.num_ids)};
  }
  const auto place_range = [&](int64_t begin, int64_t end, int32_t* next) {
    for_each_window(begin, end, [=](int64_t first, int64_t count, const int32_t* payloads) {
      place_items(0, count, [&](int64_t i) { return item(first + i, payloads[i]); }, next, words);
    });
  };
  auto starts =
      split_into_buckets(context, bags.num_ids, packing.buckets + 1, count_range, place_range);
  starts.pop_back();
  return starts;
}

// Sorts the buckets that are too large to leave to one thread, and cuts them up.
template <class Word>
std::vector<Piece> plan_pieces(const Context& context, const std::vector<int32_t>& starts,
                               int payload_bits, Word* words, Word* spare) {
  const int64_t largest = larger(kTaskWork, starts.back() / (4 * available_threads(context)));
  std::vector<Piece> pieces;
  for (int64_t bucket = 0; bucket + 1 < std::ssize(starts); ++bucket) {
    const int64_t begin = starts[bucket];
    const int64_t end = starts[bucket + 1];
    const bool shared = end - begin > largest;
    if (shared) {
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
    const int64_t high_bits = piece.bucket << packing.low_bits;
    for (int64_t i = 0; i < groups; ++i) {
      distinct_ids[piece.first_group + i] = high_bits | int64_t(words[starts[i]] >> shift);
    }
  });
}

template <class Word, class S>
void write_entries(const Piece& piece, const Packing& packing, const Bags& bags, const Word* words,
                   int32_t* sources, S* gains) {
  vectorized([=]<int>() {
    const Word mask = (Word{1} << packing.payload_bits) - 1;
    for (int64_t j = piece.begin; j < piece.end; ++j) {
      sources[j] = static_cast<int32_t>(words[j] & mask);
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
  // Once no sort needs it, it holds the sources, and the offsets too if its words leave room.
  const auto spare = context.scratch<Word>(bags.num_ids + 1);
  const auto starts = bags.ids.typed(
      [&](const auto* ids) { return split_entries(context, bags, ids, packing, words.get()); });
  auto pieces = plan_pieces(context, starts, packing.payload_bits, words.get(), spare.get());
  const int64_t entries = starts.back();
  const auto for_each_piece = [&](const auto& body) {
    run_ranges(context, std::ssize(pieces), entries * 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        body(i, pieces[i]);
      }
    });
  };

  std::vector<int64_t> counts(pieces.size());
  for_each_piece([&](int64_t i, const Piece& piece) {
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

Groups group_by_id(const Context& context, const Bags& bags, int64_t num_rows, DType dtype) {
  const Packing packing(bags, num_rows);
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
