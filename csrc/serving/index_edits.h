// Works out how a change edits a served table's index, without writing to the index. Lookups can
// therefore go on meanwhile, and the work is proportional to the size of the change.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "index/compact_index.h"
#include "index/hash_index.h"
#include "serving/free_ranges.h"

namespace tsg {

// A view of a vector of words with pending edits laid over it. Edits may lie past the vector's end.
class WordEdits {
 public:
  explicit WordEdits(const int64_t* words = nullptr) : words_(words) {}

  int64_t operator[](int64_t position) const {
    const auto edit = edits.find(position);
    return edit == edits.end() ? words_[position] : edit->second;
  }

  std::unordered_map<int64_t, int64_t> edits;

 private:
  const int64_t* words_;
};

// One id of a change.
struct ChangedId {
  static constexpr int64_t kDropped = -1;

  int64_t id;
  int64_t source;  // its new row's position in the change, or kDropped
};

struct RowCopies {
  std::vector<int64_t> targets;
  std::vector<int64_t> sources;

  void add(int64_t target, int64_t source) {
    targets.push_back(target);
    sources.push_back(source);
  }
};

// The writes that a change makes to a table's rows. No row is the target of two of them.
struct RowEdits {
  RowCopies written;  // from the change
  RowCopies moved;    // from the table as it is now
  std::vector<int64_t> cleared;
};

struct BitmapEdits {
  RowEdits rows;
  WordEdits coarse;
  WordEdits fine;
};

// Plans edits to a bitmap index, and tracks the free space in its rows and fine words. Each word
// records where its rows end, so a run of 32 ids that gains or loses a row can move to any free
// range, without moving other runs. The fine words of one coarse word move in the same way.
class BitmapEditor {
 public:
  // Reads the whole index to find the free space, and throws if the index is damaged.
  explicit BitmapEditor(const CompactIndex& index);

  // `ids` must ascend, and be in range. From here on, the editor assumes that the returned edits
  // have been written.
  BitmapEdits edit(const CompactIndex& index, const std::vector<ChangedId>& ids);

  int64_t rows_needed() const { return free_rows_.end(); }
  int64_t fine_words_needed() const { return free_words_.end(); }

 private:
  FreeRanges free_rows_;
  FreeRanges free_words_;
};

// The sizes that a hash table's index must have to take a change.
struct KeyRoom {
  int64_t rows;
  int64_t slots;
};
KeyRoom room_for(const HashIndex& index, const std::vector<ChangedId>& keys);

// Copies the index into `zeros`, which has index_words(room.rows) words, and returns the larger
// index. Every key keeps its row.
HashIndex enlarge_index(const HashIndex& index, KeyRoom room, int64_t* zeros);

struct KeyEdits {
  RowEdits rows;
  WordEdits words;
};

// Plans the edits to a hash index. The keys must be distinct, and the index must have the sizes
// that room_for asks for.
KeyEdits edit_keys(const HashIndex& index, const std::vector<ChangedId>& keys);

}  // namespace tsg
