// Reads the safetensors format: the length of a JSON header, the header, and the tensors. A server
// links LibTorch alone, which offers no JSON parser, and the header needs very little of one.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "serving/named_tensors.h"
#include "serving/patch.h"

namespace tsg {
namespace {

constexpr const char* kNoSafetensors =
    "it is cut short, altered, or not in the safetensors format; copy the file from its source "
    "again";

struct StoredType {
  const char* code;
  ScalarType type;
  int64_t bytes;
};

constexpr StoredType kStoredTypes[] = {
    {"F64", ScalarType::Double, 8},
    {"F32", ScalarType::Float, 4},
    {"F16", ScalarType::Half, 2},
    {"BF16", ScalarType::BFloat16, 2},
    {"F8_E4M3", ScalarType::Float8_e4m3fn, 1},
    {"F8_E5M2", ScalarType::Float8_e5m2, 1},
    {"BOOL", ScalarType::Bool, 1},
    {"I64", ScalarType::Long, 8},
    {"I32", ScalarType::Int, 4},
    {"I16", ScalarType::Short, 2},
    {"I8", ScalarType::Char, 1},
    {"U64", ScalarType::UInt64, 8},
    {"U32", ScalarType::UInt32, 4},
    {"U16", ScalarType::UInt16, 2},
    {"U8", ScalarType::Byte, 1},
};

// Parses the subset of JSON that a header uses. The names that this package writes have no escapes,
// so escapes such as \u0041 are not decoded.
class HeaderReader {
 public:
  explicit HeaderReader(const std::string& text) : in_(text) {}

  // Calls `read_value(key)` for each member of an object.
  template <class ReadValue>
  void object(const ReadValue& read_value) {
    items('{', '}', [&] {
      const std::string key = string();
      require(accept(':'), kNoSafetensors);
      read_value(key);
    });
  }

  std::string string() {
    std::string text;
    require((in_ >> std::ws).peek() == '"' && in_ >> std::quoted(text), kNoSafetensors);
    return text;
  }

  std::vector<int64_t> counts() {
    std::vector<int64_t> values;
    items('[', ']',
          [&] { require(in_ >> values.emplace_back() && values.back() >= 0, kNoSafetensors); });
    return values;
  }

  bool has_ended() { return (in_ >> std::ws).eof(); }

 private:
  bool accept(char mark) { return (in_ >> std::ws).peek() == mark && in_.ignore(); }

  template <class ReadItem>
  void items(char open, char close, const ReadItem& read_item) {
    require(accept(open), kNoSafetensors);
    for (bool is_first = true; !accept(close); is_first = false) {
      require(is_first || accept(','), kNoSafetensors);
      read_item();
    }
  }

  std::istringstream in_;
};

struct FileEntry {
  std::string name;
  std::string code;
  Shape shape;
  std::vector<int64_t> span;
};

std::vector<FileEntry> parse_header(const std::string& text) {
  HeaderReader reader(text);
  std::vector<FileEntry> entries;
  reader.object([&](const std::string& name) {
    if (name == "__metadata__") {
      return reader.object([&](const std::string& /*key*/) { reader.string(); });
    }
    FileEntry& entry = entries.emplace_back(FileEntry{name, "", {}, {}});
    reader.object([&](const std::string& key) {
      if (key == "dtype") {
        entry.code = reader.string();
      } else {
        require(key == "shape" || key == "data_offsets", kNoSafetensors);
        (key == "shape" ? entry.shape : entry.span) = reader.counts();
      }
    });
    require(entry.span.size() == 2, kNoSafetensors);
  });
  require(reader.has_ended(), kNoSafetensors);
  std::ranges::sort(entries, {}, &FileEntry::span);
  return entries;
}

// The caller must have checked the entry's span against the size of the file.
Tensor allocate_entry(const FileEntry& entry) {
  const auto* stored = std::ranges::find(kStoredTypes, entry.code, &StoredType::code);
  require(stored != std::end(kStoredTypes), kNoSafetensors);
  int64_t bytes = stored->bytes;
  for (const int64_t size : entry.shape) {
    require(!__builtin_mul_overflow(bytes, larger<int64_t>(size, 1), &bytes), kNoSafetensors);
  }
  const bool is_empty = std::ranges::find(entry.shape, 0) != entry.shape.end();
  require((is_empty ? 0 : bytes) == entry.span[1] - entry.span[0], kNoSafetensors);
  return host_zeros(entry.shape, stored->type);
}

}  // namespace

NamedTensors NamedTensors::read(const std::string& path) {
  constexpr int64_t kLongestHeader = 100'000'000;  // as the format has it
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  require(file && std::filesystem::is_regular_file(path),
          "it is no file that can be read; check the path and its permissions");
  int64_t left = int64_t{file.tellg()} - int64_t{sizeof(int64_t)};
  int64_t length = -1;
  file.seekg(0).read(reinterpret_cast<char*>(&length), sizeof(length));
  require(file && length >= 0 && length <= smaller(left, kLongestHeader), kNoSafetensors);
  std::string header(length, ' ');
  file.read(header.data(), length);
  left -= length;
  NamedTensors result;
  int64_t end = 0;
  for (const FileEntry& entry : parse_header(header)) {
    require(entry.span[0] == end && entry.span[1] <= left, kNoSafetensors);
    const Tensor tensor = allocate_entry(entry);
    file.read(static_cast<char*>(tensor.mutable_data_ptr()), entry.span[1] - end);
    end = entry.span[1];
    require(file && result.entries.emplace(entry.name, tensor).second, kNoSafetensors);
  }
  require(end == left, kNoSafetensors);
  return result;
}

}  // namespace tsg
