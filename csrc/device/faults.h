// Bad input that a kernel has found, kept on the device so that nobody need wait for the verdict.
#pragma once

#include "core/error.h"
#include "device/host_reads.h"

namespace tsg {

// What a vector of indices must be. kRoom instead asks that a hash table's new keys fit.
enum class Demand : uint8_t { kRange, kSorted, kOffsets, kOffsetsWithLast, kIncreasing, kRoom };

// All that an error's message needs. The texts are the host's, and live as long as the process.
struct Finding {
  const void* table = nullptr;  // the memory of the table that was to be read, if there is one
  Demand demand = Demand::kRange;
  Name name = "";
  int64_t limit = 0;
  const char* limit_name = "";
  int64_t position = 0;
  int64_t value = 0;
  int64_t previous = 0;
  const char* feature = nullptr;  // for a stack: the feature, and the position among its ids
  int64_t position_in_feature = 0;
  const char* objection = nullptr;  // for a rule: what it has against the row at `position`
  double weight = 0;                // one of that row's
  const char* complaint = nullptr;  // if set, the whole message after the name

  [[noreturn]] void raise() const;
};

// torch_sparsegrad/_errors.py reads the first two words.
struct Fault {
  int64_t claims = 0;  // the kernel that raises it from 0 writes `first`
  Finding first;
};

// A copy of the text that is never freed. Each distinct text is stored once.
const char* lasting(const std::string& text);

// Where the kernels of one call record the first fault.
class FaultLog {
 public:
  // Inside tsg.deferred_errors, a call that `may_defer` uses the device's status. Any other has a
  // record of its own.
  FaultLog(const Context& context, bool may_defer);
  FaultLog(const FaultLog&) = delete;
  FaultLog& operator=(const FaultLog&) = delete;

  Fault* record() const { return record_; }

  // Reads that are added here share the wait of `raise`, which completes them.
  HostReads& reads() { return reads_; }

  // Throws for a fault in a record of its own. On CUDA that waits for the stream.
  void raise();

 private:
  HostReads reads_;
  Fault on_host_;  // a CPU's own record, or the copy of a GPU's
  Scratch<Fault> on_device_;
  Fault* record_;
};

}  // namespace tsg
