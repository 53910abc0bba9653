#include "serving/named_tensors.h"

#include "core/hashes.h"
#include "serving/patch.h"

namespace tsg {
namespace {

uint64_t with_bytes(uint64_t hash, const void* bytes, size_t size) {
  return extend_hash(hash, fingerprint64({static_cast<const uint8_t*>(bytes), int64_t(size)}));
}

}  // namespace

NamedTensors::NamedTensors(const Texts& names, const Tensors& tensors) {
  require_length("tensors", tensors.size(), names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    entries.emplace(names[i], on_host(tensors[i]));
  }
}

int64_t NamedTensors::digest(const std::optional<std::string>& left_out) const {
  uint64_t hash = 0;
  for (const auto& [name, tensor] : entries) {
    if (name == left_out) {
      continue;
    }
    hash = with_bytes(hash, name.data(), name.size());
    hash = extend_hash(hash, static_cast<uint64_t>(tensor.scalar_type()));
    hash = with_bytes(hash, tensor.sizes().data(), tensor.dim() * sizeof(int64_t));
    hash = with_bytes(hash, tensor.const_data_ptr(), tensor.numel() * tensor.element_size());
  }
  return static_cast<int64_t>(hash);
}

int64_t NamedTensors::format(const std::string& header) const {
  const bool has_numbers = has(header) && (*this)[header].scalar_type() == ScalarType::Long &&
                           (*this)[header].numel() > 0;
  return has_numbers ? numbers(header)[0] : 0;
}

bool NamedTensors::is_sealed_by(const std::string& header) const {
  return format(header) > 0 && numbers(header).size() == 2 && numbers(header)[1] == digest(header);
}

const Tensor& NamedTensors::operator[](const std::string& name) const {
  const auto found = entries.find(name);
  require(found != entries.end(), "the entry '", name, "' is missing");
  return found->second;
}

std::vector<int64_t> NamedTensors::numbers(const std::string& name) const {
  const Tensor& tensor = (*this)[name];
  require_type(name.c_str(), tensor, ScalarType::Long);
  const auto* first = static_cast<const int64_t*>(tensor.const_data_ptr());
  return {first, first + tensor.numel()};
}

std::string NamedTensors::text(const std::string& name) const {
  const Tensor& tensor = (*this)[name];
  require_type(name.c_str(), tensor, ScalarType::Byte);
  const auto* first = static_cast<const char*>(tensor.const_data_ptr());
  return {first, first + tensor.numel()};
}

Texts NamedTensors::texts(const std::string& name) const {
  std::istringstream all(text(name));
  Texts result;
  for (std::string each; std::getline(all, each, '\0');) {
    result.push_back(each);
  }
  return result;
}

}  // namespace tsg
