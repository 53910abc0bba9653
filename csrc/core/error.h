// Errors for bad input. Each names the argument and its value.
#pragma once

#include <cstdint>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tsg {

// An argument's name, or that of one element of a list. It becomes text only in an error.
struct Name {
  const char* text;
  int64_t index = -1;
  const char* key = nullptr;  // in place of the index

  Name(const char* name) : text(name) {}
  Name(const char* name, int64_t position, const char* its_key = nullptr)
      : text(name), index(position), key(its_key) {}
};

inline std::ostream& operator<<(std::ostream& out, const Name& name) {
  out << name.text;
  if (name.key != nullptr) {
    return out << "['" << name.key << "']";
  }
  return name.index < 0 ? out : out << "[" << name.index << "]";
}

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw std::invalid_argument(join(parts...));
}

[[noreturn]] inline void fail_out_of_range(Name name, int64_t position, int64_t value,
                                           int64_t limit, const char* limit_name) {
  throw std::out_of_range(join(name, "[", position, "] = ", value, " is outside [0, ", limit,
                               "), the range of ", limit_name));
}

// Out-of-memory errors start with torch's own words, because batch-size finders search for them.
inline constexpr const char* kHostIsFull =
    "DefaultCPUAllocator: can't allocate memory: out of memory.";
inline constexpr const char* kDeviceIsFull = "CUDA out of memory.";

// Rethrows the current exception with `prefix` before its message. out_of_range and
// invalid_argument keep their types, and the other standard exceptions become runtime_error.
[[noreturn]] inline void rethrow_with_prefix(const std::string& prefix) {
  try {
    throw;
  } catch (const std::out_of_range& error) {
    throw std::out_of_range(prefix + error.what());
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(prefix + error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error(prefix + kHostIsFull);
  } catch (const std::exception& error) {
    throw std::runtime_error(prefix + error.what());
  }
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) {
    fail(parts...);
  }
}

}  // namespace tsg
