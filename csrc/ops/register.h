// Registers a C++ function as an op's kernel for the device that this library is built for.
//
// It stands in for TORCH_BOX, which leaks every string argument (torch 2.11 to 2.13 at least), and
// it puts the op's name in front of each error.
#pragma once

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "ops/call.h"

namespace tsg {
namespace boxing {

template <class T>
struct Unbox {
  static T from(StableIValue value) { return torch::stable::detail::to<T>(value); }
};

template <>
struct Unbox<std::string> {
  static std::string from(StableIValue value) {
    auto* handle = torch::stable::detail::to<StringHandle>(value);
    size_t length = 0;
    const char* text = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
    std::string result(text, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return result;
  }
};

template <>
struct Unbox<std::vector<std::string>> {
  static std::vector<std::string> from(StableIValue value) {
    std::vector<std::string> result;
    for (const StableIValue item : torch::stable::detail::to<std::vector<StableIValue>>(value)) {
      result.push_back(Unbox<std::string>::from(item));
    }
    return result;
  }
};

template <>
struct Unbox<std::optional<std::string>> {
  static std::optional<std::string> from(StableIValue value) {
    const auto inner = torch::stable::detail::to<std::optional<StableIValue>>(value);
    return inner ? std::optional(Unbox<std::string>::from(*inner)) : std::nullopt;
  }
};

template <class T>
void push(StableIValue* stack, const T& result) {
  *stack = torch::stable::detail::from(result);
}

template <class... Ts>
void push(StableIValue* stack, const std::tuple<Ts...>& results) {
  std::apply([&](const Ts&... each) { (push(stack++, each), ...); }, results);
}

// The message of the last invalid_argument that a kernel has thrown on this thread. Newer torches
// turn that type into RuntimeError, and torch_sparsegrad/_base/library.py turns it into ValueError.
inline thread_local std::string last_refusal;

// Rethrows the exception being handled, with a prefix. Every boxed kernel's errors leave this way.
[[noreturn]] inline void rethrow_to_torch(const std::string& prefix) {
  try {
    rethrow_with_prefix(prefix);
  } catch (const std::invalid_argument& error) {
    last_refusal = error.what();
    throw;
  }
}

template <auto kFunction>
struct Kernel;

template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Kernel<kFunction> {
  static inline const char* name = nullptr;

  static void run(StableIValue* stack, uint64_t arguments, uint64_t /*results*/) {
    try {
      require(arguments == sizeof...(Arguments), "the kernel does not fit the schema");
      [[maybe_unused]] const auto values = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
        return std::make_tuple(Unbox<std::decay_t<Arguments>>::from(stack[kAt])...);
      }(std::index_sequence_for<Arguments...>{});
      if constexpr (std::is_void_v<Result>) {
        std::apply(kFunction, values);
      } else {
        push(stack, std::apply(kFunction, values));
      }
    } catch (...) {
      rethrow_to_torch(prefix());
    }
  }

  static std::string prefix() { return *name == '\0' ? "" : join(name, ": "); }
};

}  // namespace boxing

// Registers kFunction as the kernel of the op `name`, and prefixes its errors with that name. A
// private op passes a name that users know as `name_in_errors`, or "" if it adds its own prefix.
template <auto kFunction, class Library>
void implement(Library& library, const char* name, const char* name_in_errors = nullptr) {
  boxing::Kernel<kFunction>::name = name_in_errors != nullptr ? name_in_errors : name;
  library.impl(name, &boxing::Kernel<kFunction>::run);
}

}  // namespace tsg

#ifdef USE_CUDA
#define TSG_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(torch_sparsegrad, CUDA, library)
#define TSG_DEVICE_SERVICES(define, implement) \
  TSG_SERVICES_IN(_torch_sparsegrad_cuda, define, implement)
#else
#define TSG_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(torch_sparsegrad, CPU, library)
#define TSG_DEVICE_SERVICES(define, implement) \
  TSG_SERVICES_IN(_torch_sparsegrad_cpu, define, implement)
#endif

// Ops that Python sends to one of the two libraries by their namespace, not by a tensor's device.
#define TSG_SERVICES_IN(space, define, implement)                        \
  STABLE_TORCH_LIBRARY_FRAGMENT(space, library) {                        \
    define(library);                                                     \
  }                                                                      \
  STABLE_TORCH_LIBRARY_IMPL(space, CompositeExplicitAutograd, library) { \
    implement(library);                                                  \
  }
