#include "ops/hash_arguments.h"

#include "device/device.h"
#include "index/index_checks.h"

namespace tsg {
namespace {

std::shared_mutex& index_mutex() {
  static std::shared_mutex mutex;
  return mutex;
}

// Returns the tensor's own memory. Kernels write to it, so a contiguous copy would not do.
int64_t* words_in_place(Call& call, Name name, const Tensor& words) {
  call.require_usable(name, words);
  require_type(name, words, ScalarType::Long);
  require(words.is_contiguous(), name, " is not contiguous");
  return static_cast<int64_t*>(const_cast<void*>(words.const_data_ptr()));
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

int64_t* words_of_index(Call& call, Name name, const Tensor& index) {
  int64_t* words = words_in_place(call, name, index);
  require(rows_of_index(index.numel()) >= 0, name, kIndexIsSpoiled);
  return words;
}

void require_tables(const char* name, const std::vector<int64_t>& of_features, int64_t tables) {
  for (int64_t i = 0; i < std::ssize(of_features); ++i) {
    require(of_features[i] >= -1 && of_features[i] < tables, Name(name, i), " is ", of_features[i],
            ", but there are ", tables, " indexes");
  }
}

std::vector<HashTable> read_indexes(Call& call, const Tensors& indexes, int64_t step,
                                    HostReads* along) {
  std::vector<HashTable> tables(indexes.size() / step);
  HostReads alone(call);
  HostReads& reads = along != nullptr ? *along : alone;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    HashIndex& index = tables[t].index;
    index.words = words_of_index(call, {"indexes", t * step}, indexes[t * step]);
    reads.add(&index.facts, reinterpret_cast<const IndexFacts*>(index.words));
  }
  reads.finish();
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const int64_t rows = rows_of_index(indexes[t * step].numel());
    require(tables[t].index.facts.are_sound(rows, slots_for(rows)), Name("indexes", t * step),
            kIndexIsSpoiled);
  }
  return tables;
}

HashTables::HashTables(Call& call, const HashArguments& arguments, FaultLog& log)
    : call_(&call), indexes_(&arguments.indexes), lock_(arguments.trains()), writes_(call) {
  const auto& [matrices, indexes, places, admits, states, starts] = arguments;
  require_length("indexes", indexes.size(), 2 * admits.size());
  require_length("places", places.size(), kPlaceFields * admits.size());
  require_length("starts", starts.size(), 2 * states.size());
  for (size_t i = 0; i < indexes.size(); ++i) {
    if (admits[i / 2] && indexes[i].defined()) {
      indexes[i].mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    }
  }
  tables.resize(admits.size());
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
    table.index.words = words_of_index(call, {"indexes", 2 * t}, indexes[2 * t]);
    const int64_t max_rows = rows_of_index(indexes[2 * t].numel());
    const int64_t m = places[kPlaceFields * t];
    const int64_t first_row = places[kPlaceFields * t + 1];
    require_count("the matrix in places", m, std::ssize(matrices) - 1);
    const Name name("matrices", m);
    table.admits = admits[t];
    if (table.admits && !written[m]) {
      written[m] = writes_.target(name, matrices[m]);
    }
    const Matrix whole = written[m] ? *written[m] : call.table(name, matrices[m]);
    require_float(name, matrices[m]);
    table.weight = rows_from(name, whole, first_row, max_rows);
    for (size_t i = 0; table.admits && i < state_of[m].size(); ++i) {
      const HashTable::State& state = state_of[m][i];
      table.state.push_back({rows_from("states", state.rows, first_row, max_rows), state.initial});
    }
  }
  for_each_part(call, std::ssize(tables), [&](int64_t t) {
    check_hash_table(call, {"indexes", 2 * t}, tables[t].index.words, tables[t].weight,
                     arguments.places[kPlaceFields * t + 2], log.record());
  });
}

void HashTables::read_facts(FaultLog& log) {
  for (HashTable& table : tables) {
    log.reads().add(&table.index.facts, reinterpret_cast<const IndexFacts*>(table.index.words));
  }
  log.raise();
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const IndexFacts& facts = tables[t].index.facts;
    if (tables[t].admits && facts.min_count > 1) {
      const Tensor& counters = (*indexes_)[2 * t + 1];
      tables[t].counters = words_in_place(*call_, {"indexes", 2 * t + 1}, counters);
      require(facts.lines > 0, "min_count is ", facts.min_count,
              ", but was 1 when the table was made; make a new table with that min_count");
      require(facts.counts_within(counters.numel() / kWordsPerCounterLine),
              Name("indexes", 2 * t + 1), " has ", counters.numel(), " words, too few for ",
              facts.lines, " lines of counters on ", facts.shards, " shard(s)");
    }
  }
}

}  // namespace tsg
