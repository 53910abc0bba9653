// The named tensors that make up a change or a package, with the checksum that seals them.
#pragma once

#include <map>

#include "ops/tensors.h"

namespace tsg {

using Texts = std::vector<std::string>;

class NamedTensors {
 public:
  NamedTensors(const Texts& names, const Tensors& tensors);

  // Reads a file in the safetensors format.
  static NamedTensors read(const std::string& path);

  // Hashes the names, types, shapes and bytes of all entries but `left_out`. Stored files hold the
  // result, so this function must never change.
  int64_t digest(const std::optional<std::string>& left_out = std::nullopt) const;

  // The entry named `header` holds a format version, and then the digest of the other entries.
  // `format` returns the version, or 0 if there is none, and `is_sealed_by` checks the digest.
  int64_t format(const std::string& header) const;
  bool is_sealed_by(const std::string& header) const;

  bool has(const std::string& name) const { return entries.contains(name); }
  const Tensor& operator[](const std::string& name) const;

  std::vector<int64_t> numbers(const std::string& name) const;  // reads an int64 entry
  std::string text(const std::string& name) const;              // reads a uint8 entry
  Texts texts(const std::string& name) const;                   // reads NUL-terminated strings

  std::map<std::string, Tensor> entries;  // all contiguous, and on the CPU

 private:
  NamedTensors() = default;
};

}  // namespace tsg
