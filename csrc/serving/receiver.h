// Applies a tracker's changes to the tensors of a served model, for Python and C++ alike.
#pragma once

#include "serving/named_tensors.h"
#include "serving/patch.h"

namespace tsg {

// Describes one part of a model: a table or a dense tensor. torch_sparsegrad/nn/_parts.py writes
// these fields, and packages store them.
struct PartFields {
  // NOLINTNEXTLINE(performance-enum-size): the fields are copied from a list of int64
  enum Kind : int64_t { kDense, kPlain, kBitmap, kHashed };

  Kind kind;
  int64_t precision;  // which of the change's digests are this part's
  int64_t format;     // the row format's position in kRowFormats
  int64_t width;
  int64_t num_ids;
  int64_t drops_zeros;
  int64_t may_grow;
  // The remaining fields are positions in the list of state tensors.
  int64_t digest;  // one word: the digest that the tracked part had at the last applied change
  int64_t rows;
  int64_t index[2];  // coarse and fine, or a hash table's words
};

// "The state" is the list of the model's tensors. The caller owns it, and must keep all readers out
// during `commit`.
class Receiver {
 public:
  // `outline` is the digest of the parts' names and shapes.
  Receiver(const std::vector<int64_t>& fields, const Texts& names, int64_t outline,
           const Tensors& state);

  // Checks the changes, and prepares every write without making any. Returns the state to use after
  // `commit`, in which a tensor that lacked room is replaced by a larger copy.
  Tensors prepare(Tensors state, const NamedTensors& changes);

  void commit();

  // The byte that a handle aliases. See ops/handles.h.
  char byte = 0;

 private:
  struct Part : PartFields {
    std::string name;
    std::optional<BitmapEditor> editor;
    OptionalTensor mirrors[2];  // host copies of the index tensors that are not plain
  };

  // The changed rows of one part, converted to the format in which the part is served.
  struct Rows {
    Tensor values;
    std::vector<ChangedId> ids;
  };

  void read_indexes(const Tensors& state);
  std::vector<int64_t> next_digests(const Tensors& state, const NamedTensors& changes) const;
  static Rows read_rows(const Part& part, int64_t number, const Tensor& table,
                        const NamedTensors& changes);
  void prepare_part(Part& part, int64_t number, Tensors& state, const NamedTensors& changes);
  void prepare_bitmap(Part& part, Tensors& state, const Rows& rows);
  void prepare_keys(Part& part, Tensors& state, const Rows& rows);
  void add_rows(const Tensor& table, const Rows& rows, RowEdits edits);
  void add_words(const Part& part, int which, const Tensors& state, const WordEdits& words);

  std::vector<Part> parts_;
  int64_t outline_;
  std::vector<Patch> patches_;
  bool is_ready_ = false;
  bool has_run_ahead_ = false;  // the editors know of a change that was never committed
};

}  // namespace tsg
