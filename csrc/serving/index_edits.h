// Works out what a change does to a served table's index, and writes nothing. So lookups go on
// meanwhile, and the work follows the size of the change.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "index/compact_index.h"
#include "index/hash_index.h"
#include "serving/free_ranges.h"

namespace tsg {

// A vector of words as it will be once these edits are written. They may lie past its end.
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

// No row is the target of two of these.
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

// A word says where its rows end, so a run of 32 ids that gains or loses a row moves by itself, to
// wherever there is room. The runs of a coarse word move likewise. This knows where there is room.
class BitmapEditor {
 public:
  // It reads the whole index, and refuses a damaged one.
  explicit BitmapEditor(const CompactIndex& index);

  // `ids` ascend, and are in range. From now on it takes the result to have been written.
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

// Fills `zeros`, which has index_words(room.rows) words, with the same keys in the same rows.
HashIndex enlarge_index(const HashIndex& index, KeyRoom room, int64_t* zeros);

struct KeyEdits {
  RowEdits rows;
  WordEdits words;
};

// The keys are distinct, and the index has the room.
KeyEdits edit_keys(const HashIndex& index, const std::vector<ChangedId>& keys);

}  // namespace tsg
