#include "ops/hash_arguments.h"

#include <algorithm>

#include "core/limits.h"
#include "index/new_rows.h"

namespace tsg {
namespace {

std::shared_mutex& index_mutex() {
  static std::shared_mutex mutex;
  return mutex;
}

// It is read and written where it lies.
int64_t* words_in_place(Call& call, Name name, const Tensor& words) {
  call.require_usable(name, words);
  require_type(name, words, ScalarType::Long);
  require(words.is_contiguous(), name, " is not contiguous");
  return static_cast<int64_t*>(const_cast<void*>(words.const_data_ptr()));
}

bool is_sound(const IndexFacts& facts, int64_t words) {
  const auto within = [](int64_t value, int64_t least, int64_t most) {
    return least <= value && value <= most;
  };
  return facts.seal == IndexFacts::kSeal && within(facts.max_rows, 0, kMaxIds) &&
         words == index_words(facts.max_rows) && within(facts.end, 0, facts.max_rows) &&
         within(facts.num_free, 0, facts.end) && std::has_single_bit(uint64_t(facts.num_slots)) &&
         within(facts.num_slots, slots_for(facts.end - facts.num_free),
                slots_for(facts.max_rows)) &&
         within(facts.now, 0, kLastTime) && within(facts.min_count, 1, kMaxIds) &&
         within(facts.shards, 1, kMaxShards) && facts.lines >= 0 &&
         within(facts.refused, 0, INT64_MAX / 2);
}

Matrix rows_from(Name name, Matrix matrix, int64_t first, int64_t count) {
  require(first >= 0 && first <= matrix.rows - count, name, " has ", matrix.rows,
          " rows, but a hash table needs ", count, " from row ", first);
  matrix.data = static_cast<char*>(matrix.data) + first * matrix.row_stride * matrix.element_bytes;
  matrix.rows = count;
  return matrix;
}

}  // namespace

IndexLock::IndexLock(bool changes) {
  if (changes) {
    writing_ = std::unique_lock(index_mutex());
  } else {
    reading_ = std::shared_lock(index_mutex());
  }
}

std::vector<HashTable> read_indexes(Call& call, const Tensors& indexes, int64_t step) {
  std::vector<HashTable> tables(indexes.size() / step);
  std::vector<HashIndex*> unread(tables.size());
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    tables[t].index.words = words_in_place(call, {"indexes", t * step}, indexes[t * step]);
    require(indexes[t * step].numel() >= kFactWords, Name("indexes", t * step), " has ",
            indexes[t * step].numel(), " words, which is too few for a hash table's index");
    unread[t] = &tables[t].index;
  }
  read_facts(call, unread);
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    require(is_sound(tables[t].index.facts, indexes[t * step].numel()), Name("indexes", t * step),
            " is a hash table's index that has been overwritten or averaged. Copy a hash table's "
            "buffers, as AveragedModel does with use_buffers=False, and then load the table again");
  }
  return tables;
}

HashTables::HashTables(Call& call, const HashArguments& arguments)
    : lock_(std::ranges::find(arguments.admits, true) != arguments.admits.end()), writes_(call) {
  const auto& [matrices, indexes, places, admits, states, starts] = arguments;
  require_length("indexes", indexes.size(), 2 * admits.size());
  require_length("places", places.size(), kPlaceFields * admits.size());
  require_length("starts", starts.size(), 2 * states.size());
  for (size_t i = 0; i < indexes.size(); ++i) {
    if (admits[i / 2] && indexes[i].defined()) {
      indexes[i].mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    }
  }
  tables = read_indexes(call, indexes, 2);
  std::vector<std::optional<Matrix>> written(matrices.size());
  std::vector<std::vector<HashTable::State>> state_of(matrices.size());
  for (int64_t i = 0; i < std::ssize(states); ++i) {
    const double matrix = starts[2 * i];
    require(matrix >= 0 && matrix < double(matrices.size()), "starts names the matrix ", matrix);
    const Matrix rows = writes_.target({"states", i}, states[i]);
    require_float({"states", i}, states[i]);
    state_of[size_t(matrix)].push_back({rows, starts[2 * i + 1]});
  }
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    HashTable& table = tables[t];
    const IndexFacts& facts = table.index.facts;
    const int64_t m = places[kPlaceFields * t];
    const int64_t first_row = places[kPlaceFields * t + 1];
    require(places[kPlaceFields * t + 2] == facts.renumberings,
            "a hash table has been given the buffers of one that has evicted or loaded keys since "
            "they were copies, so its rows mix those of different keys. Make a new AveragedModel "
            "after evict or a load");
    require_count("the matrix in places", m, std::ssize(matrices) - 1);
    const Name name("matrices", m);
    table.admits = admits[t];
    if (table.admits && !written[m]) {
      written[m] = writes_.target(name, matrices[m]);
    }
    const Matrix whole = written[m] ? *written[m] : call.table(name, matrices[m]);
    require_float(name, matrices[m]);
    table.weight = rows_from(name, whole, first_row, facts.max_rows);
    require(facts.end > 0 || facts.now > 0 || !has_values_at_ends(call, table.weight),
            "a hash table's weight was written before the table had any key, but each key's row "
            "is drawn when the key arrives. Pass init_std in place of torch.nn.init, or build the "
            "table with from_items. reset_parameters() clears the weight");
    if (!table.admits) {
      continue;
    }
    for (const HashTable::State& state : state_of[m]) {
      const Matrix own = rows_from("states", state.rows, first_row, facts.max_rows);
      table.state.push_back({own, state.initial});
    }
    if (facts.min_count > 1) {
      const Tensor& counters = indexes[2 * t + 1];
      table.counters = words_in_place(call, {"indexes", 2 * t + 1}, counters);
      require(facts.lines > 0, "min_count is ", facts.min_count,
              ", but was 1 when the table was made");
      require((facts.lines - 1) / facts.shards < counters.numel() / kWordsPerCounterLine,
              Name("indexes", 2 * t + 1), " has ", counters.numel(), " words, too few for ",
              facts.lines, " lines of counters on ", facts.shards, " shard(s)");
    }
  }
}

std::vector<KeyColumn> feature_columns(const Context& context, const StackInput& input,
                                       int64_t features) {
  const std::vector<int64_t> starts = feature_starts(context, input, features);
  std::vector<KeyColumn> columns(features);
  for (int64_t i = 0; i < features; ++i) {
    columns[i] = input.by_sample ? KeyColumn{input.bags.ids, i, input.batch, features}
                                 : KeyColumn{input.bags.ids, starts[i], starts[i + 1] - starts[i]};
  }
  return columns;
}

}  // namespace tsg
