#include "serving/receiver.h"

#include <algorithm>

#include "core/limits.h"
#include "ops/hash_arguments.h"
#include "ops/stored_table.h"

namespace tsg {
namespace {

constexpr int64_t kChangesFormat = 2;

// A change has each part's digests before and after it, at four precisions: the part's own type,
// float32, float16 and bfloat16. Of the last three, a type that is not narrower than the part's own
// has kNoDigest.
constexpr int64_t kPrecisions = 4;
constexpr int64_t kNoDigest = -1;

// A table that lacks room grows a quarter past what it needs, which spreads the cost of copying it
// over many changes.
int64_t with_room(int64_t needed) {
  return smaller(needed + needed / 4, larger(needed, kMaxIds));
}

template <class Work>
void naming(const std::string& part, const Work& work) {
  try {
    work();
  } catch (...) {
    rethrow_with_prefix(join(part.empty() ? "the model" : part, ": "));
  }
}

void require_sealed_changes(const NamedTensors& changes) {
  const int64_t format = changes.format("header");
  require(format <= kChangesFormat, "the changes have format ", format,
          ", so upgrade torch_sparsegrad: this version reads up to ", kChangesFormat);
  require(format != 1, "the changes have format 1, which has no digests for a package. Apply them ",
          "to the model with tsg.nn.apply_changes, and save a new package");
  require(changes.is_sealed_by("header"),
          "the changes are damaged: a part of them is missing or altered; copy them from their "
          "source again");
}

std::vector<bool> find_zero_rows(const Tensor& rows) {
  const Matrix matrix = new_rows(rows);
  std::vector<bool> is_zero(matrix.rows);
  with_float_type(matrix.dtype, [&]<class T>() {
    for (int64_t i = 0; i < matrix.rows; ++i) {
      is_zero[i] = std::all_of(matrix.row<T>(i), matrix.row<T>(i) + matrix.width,
                               [](T value) { return Sum<T>(value) == 0; });
    }
  });
  return is_zero;
}

CompactIndex bitmap_of(const PartFields& part, const Tensor& rows, const Tensor& coarse,
                       const Tensor& fine) {
  require_shape("coarse", coarse, {divide_up(part.num_ids, kIdsPerCoarseWord)});
  require_dims("fine", fine, 1);
  return {static_cast<const CompactWord*>(coarse.const_data_ptr()),
          static_cast<const CompactWord*>(fine.const_data_ptr()), uint64_t(part.num_ids),
          uint64_t(fine.numel()), uint64_t(rows.size(0))};
}

int count_indexes(const PartFields& part) {
  return part.kind == PartFields::kBitmap ? 2 : int{part.kind == PartFields::kHashed};
}

}  // namespace

Receiver::Receiver(const std::vector<int64_t>& fields, const Texts& names, int64_t outline,
                   const Tensors& state)
    : parts_(names.size()), outline_(outline) {
  constexpr size_t kFields = sizeof(PartFields) / sizeof(int64_t);
  require_length("fields", fields.size(), kFields * names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    PartFields own{};
    memcpy(&own, fields.data() + i * kFields, sizeof(own));
    require_count("a part's kind", own.kind, PartFields::kHashed);
    require_count("a part's precision", own.precision, kPrecisions - 1);
    require_count("a part's format", own.format, std::ssize(kRowFormats) - 1);
    require_count("a part's ids", own.num_ids, kMaxRows);
    parts_[i] = {own, names[i], {}, {}};
  }
  read_indexes(state);
}

void Receiver::read_indexes(const Tensors& state) {
  for (Part& part : parts_) {
    naming(part.name, [&] {
      for (int i = 0; i < count_indexes(part); ++i) {
        const Tensor& words = state.at(part.index[i]);
        require_type("its index", words, ScalarType::Long);
        part.mirrors[i] = is_plain(words) ? std::nullopt : OptionalTensor(on_host(words));
      }
      if (part.kind == PartFields::kBitmap) {
        require_dims("its rows", state.at(part.rows), 2);
        part.editor.emplace(bitmap_of(part, state[part.rows],
                                      part.mirrors[0].value_or(state[part.index[0]]),
                                      part.mirrors[1].value_or(state[part.index[1]])));
      }
    });
  }
  has_run_ahead_ = false;
}

std::vector<int64_t> Receiver::next_digests(const Tensors& state,
                                            const NamedTensors& changes) const {
  const std::vector<int64_t> digests = changes.numbers("digests");
  require(changes.numbers("outline") == std::vector{outline_} &&
              digests.size() == parts_.size() * kPrecisions * 2,
          "the changes are of another model: its tables or layers have other names or shapes; "
          "apply changes from this model's own tracker");
  std::vector<int64_t> next;
  const Part* first_other = nullptr;
  bool has_them = true;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Part& part = parts_[i];
    const int64_t* pair = digests.data() + 2 * (i * kPrecisions + part.precision);
    require(pair[0] != kNoDigest || pair[1] != kNoDigest,
            "the changes are of another model: ", part.name.empty() ? "the model" : part.name,
            " is served in a type that is neither the tracked one nor narrower; serve it in the "
            "tracked type");
    const Tensor word = on_host(state.at(part.digest));
    require_type("a digest", word, ScalarType::Long);
    require_shape("a digest", word, {1});
    const int64_t own = *static_cast<const int64_t*>(word.const_data_ptr());
    first_other = first_other == nullptr && own != pair[0] ? &part : first_other;
    has_them &= own == pair[1];
    next.push_back(pair[1]);
  }
  if (first_other != nullptr) {
    require(!has_them, "served has these changes already; go on with the next ones");
    fail("served is not the model that these changes start from: they are out of order, or of ",
         "another model", first_other->name.empty() ? "" : ". The first part that differs is ",
         first_other->name);
  }
  return next;
}

Tensors Receiver::prepare(Tensors state, const NamedTensors& changes) {
  is_ready_ = false;
  patches_.clear();
  require_sealed_changes(changes);
  const std::vector<int64_t> digests = next_digests(state, changes);
  if (has_run_ahead_) {
    read_indexes(state);
  }
  has_run_ahead_ = true;
  for (int64_t i = 0; i < std::ssize(parts_); ++i) {
    naming(parts_[i].name, [&] { prepare_part(parts_[i], i, state, changes); });
    WordEdits digest;
    digest.edits[0] = digests[i];
    patches_.push_back(Patch::of_words(state[parts_[i].digest], digest));
  }
  is_ready_ = true;
  return state;
}

void Receiver::commit() {
  require(std::exchange(is_ready_, false), "no changes have been prepared");
  for (const Patch& patch : patches_) {
    patch.write();
  }
  patches_.clear();
  has_run_ahead_ = false;
}

Receiver::Rows Receiver::read_rows(const Part& part, int64_t number, const Tensor& table,
                                   const NamedTensors& changes) {
  Rows rows;
  if (const std::string name = join("ids/", number); changes.has(name)) {
    const std::vector<int64_t> ids = changes.numbers(name);
    const Tensor& given = changes[join("rows/", number)];
    require_float("rows", given);
    require_shape("rows", given, {std::ssize(ids), part.width});
    Call call("rows", given);
    const ScalarType type = table.scalar_type();
    if (part.format != 0) {
      const DType format = parse_format("format", kRowFormats[part.format]);
      rows.values = quantized(call, given, new_indices(changes[name]), format);
    } else if (type == ScalarType::Half && given.scalar_type() != type) {
      quantized(call, given, new_indices(changes[name]), DType::kFloat16);  // throws on overflow
      rows.values = call.copy(given, type);
    } else {
      rows.values = given.scalar_type() == type ? given : call.copy(given, type);
    }
    require_type("its rows", table, rows.values.scalar_type());
    require_shape("its rows", table, {table.size(0), rows.values.size(1)});
    const auto drops =
        part.drops_zeros != 0 ? find_zero_rows(given) : std::vector<bool>(ids.size());
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      rows.ids.push_back({ids[i], drops[i] ? ChangedId::kDropped : i});
    }
  }
  if (const std::string name = join("evicted/", number); changes.has(name)) {
    require(part.kind == PartFields::kHashed, "it has no keys to evict");
    for (const int64_t key : changes.numbers(name)) {
      rows.ids.push_back({key, ChangedId::kDropped});
    }
  }
  // A key that was evicted and then admitted again is in both lists. The stable sort keeps its new
  // row, which is listed first.
  std::ranges::stable_sort(rows.ids, {}, &ChangedId::id);
  const auto repeated = std::ranges::unique(rows.ids, {}, &ChangedId::id);
  rows.ids.erase(repeated.begin(), repeated.end());
  return rows;
}

void Receiver::prepare_part(Part& part, int64_t number, Tensors& state,
                            const NamedTensors& changes) {
  const Tensor target = state.at(part.rows);
  require_storage("it", target);
  if (part.kind == PartFields::kDense) {
    const Tensor& values = changes[join("dense/", number)];
    require_shape("its change", values, shape_of(target));
    const ScalarType type = target.scalar_type();
    patches_.emplace_back(
        target, values.scalar_type() == type ? values : Call("it", values).copy(values, type));
    return;
  }
  require_dims("its rows", target, 2);
  const Rows rows = read_rows(part, number, target, changes);
  if (rows.ids.empty()) {
    return;
  }
  if (part.kind == PartFields::kHashed) {
    return prepare_keys(part, state, rows);
  }
  const int64_t size = part.kind == PartFields::kPlain ? target.size(0) : part.num_ids;
  require(rows.ids.front().id >= 0 && rows.ids.back().id < size, "its change has ids outside [0, ",
          size, ")");
  if (part.kind == PartFields::kBitmap) {
    return prepare_bitmap(part, state, rows);
  }
  RowEdits edits;
  for (const auto [id, source] : rows.ids) {
    source == ChangedId::kDropped ? edits.cleared.push_back(id) : edits.written.add(id, source);
  }
  add_rows(target, rows, std::move(edits));
}

void Receiver::prepare_bitmap(Part& part, Tensors& state, const Rows& rows) {
  Tensor& table = state[part.rows];
  Tensor& fine = state.at(part.index[1]);
  BitmapEditor& editor = part.editor.value();
  BitmapEdits edits =
      editor.edit(bitmap_of(part, table, part.mirrors[0].value_or(state.at(part.index[0])),
                            part.mirrors[1].value_or(fine)),
                  rows.ids);
  if (editor.rows_needed() > table.size(0)) {
    table = lengthened(table, with_room(editor.rows_needed()));
  }
  if (editor.fine_words_needed() > fine.size(0)) {
    fine = lengthened(fine, with_room(editor.fine_words_needed()));
    part.mirrors[1] = is_plain(fine) ? std::nullopt : OptionalTensor(on_host(fine));
  }
  add_rows(table, rows, std::move(edits.rows));
  add_words(part, 0, state, edits.coarse);
  add_words(part, 1, state, edits.fine);
}

void Receiver::prepare_keys(Part& part, Tensors& state, const Rows& rows) {
  Tensor& table = state[part.rows];
  Tensor& words = state.at(part.index[0]);
  const Tensor readable = part.mirrors[0].value_or(words);
  Call call("its index", readable);
  HashIndex index = tsg::read_indexes(call, {readable})[0].index;
  require_shape("its rows", table, {index.facts.max_rows, table.size(1)});
  KeyRoom room = room_for(index, rows.ids);
  if (room.rows > table.size(0)) {
    require(part.may_grow != 0 && room.rows <= kMaxIds, "it needs ", room.rows, " rows, but has ",
            table.size(0), "; raise its max_rows");
    table = lengthened(table, room.rows = with_room(room.rows));
  }
  if (room.rows > index.facts.max_rows || room.slots > index.facts.num_slots) {
    const Tensor enlarged = host_zeros({index_words(room.rows)}, ScalarType::Long);
    index = enlarge_index(index, room, static_cast<int64_t*>(enlarged.mutable_data_ptr()));
    words = beside(words, enlarged);
    part.mirrors[0] = is_plain(words) ? std::nullopt : OptionalTensor(enlarged);
  }
  KeyEdits edits = edit_keys(index, rows.ids);
  add_rows(table, rows, std::move(edits.rows));
  add_words(part, 0, state, edits.words);
}

void Receiver::add_rows(const Tensor& table, const Rows& rows, RowEdits edits) {
  if (!edits.written.targets.empty()) {
    patches_.emplace_back(table, rows.values, std::move(edits.written));
  }
  if (!edits.moved.targets.empty()) {
    patches_.push_back(Patch::of_moves(table, edits.moved));
  }
  if (const size_t count = edits.cleared.size(); count > 0) {
    patches_.emplace_back(table, host_zeros({1, table.size(1)}, table.scalar_type()),
                          RowCopies{std::move(edits.cleared), std::vector<int64_t>(count)});
  }
}

void Receiver::add_words(const Part& part, int which, const Tensors& state,
                         const WordEdits& words) {
  patches_.push_back(Patch::of_words(state[part.index[which]], words));
  if (const OptionalTensor& mirror = part.mirrors[which]) {
    patches_.push_back(Patch::of_words(*mirror, words));
  }
}

}  // namespace tsg
