// Tensors by name, as changes and packages have them, with the checksum that seals them.
#pragma once

#include <map>

#include "ops/tensors.h"

namespace tsg {

using Texts = std::vector<std::string>;

class NamedTensors {
 public:
  NamedTensors(const Texts& names, const Tensors& tensors);

  // A file in the safetensors format.
  static NamedTensors read(const std::string& path);

  // Of the names, types, shapes and bytes, apart from one entry's. Stored files hold these, so the
  // function is frozen.
  int64_t digest(const std::optional<std::string>& left_out = std::nullopt) const;

  // The entry `header` has a format and then the digest of the others. Returns that format, or 0 if
  // there is none.
  int64_t format(const std::string& header) const;
  bool is_sealed_by(const std::string& header) const;

  bool has(const std::string& name) const { return entries.contains(name); }
  const Tensor& operator[](const std::string& name) const;

  std::vector<int64_t> numbers(const std::string& name) const;  // of an int64 entry
  std::string text(const std::string& name) const;              // of a uint8 one
  Texts texts(const std::string& name) const;                   // each of which ends in a 0

  std::map<std::string, Tensor> entries;  // each is plain

 private:
  NamedTensors() = default;
};

}  // namespace tsg
