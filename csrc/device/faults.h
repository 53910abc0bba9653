// Records of bad input that a kernel has found. They stay on the device, so that the host need not
// wait for each check.
#pragma once

#include "core/error.h"
#include "device/host_reads.h"

namespace tsg {

// What a vector of indices must be. kRoom instead asks that a hash table's new keys fit.
enum class Demand : uint8_t { kRange, kSorted, kOffsets, kOffsetsWithLast, kIncreasing, kRoom };

// Everything that an error's message needs. The strings are in host memory, and live as long as the
// process.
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
  // For an optimizer's rule: why it refuses the row at `position`.
  const char* objection = nullptr;
  double weight = 0;                // a weight of the refused row
  const char* complaint = nullptr;  // if set, the whole message after the name

  [[noreturn]] void raise() const;
};

// torch_sparsegrad/_errors.py reads the first two words.
struct Fault {
  int64_t claims = 0;  // the thread that increments this from 0 writes `first`
  Finding first;
};

// A copy of the text that is never freed. Each distinct text is stored once.
const char* lasting(const std::string& text);

// Where the kernels of one call record the first fault.
class FaultLog {
 public:
  // Inside tsg.deferred_errors, a call that `may_defer` uses the device's shared record. Any other
  // call gets a record of its own.
  FaultLog(const Context& context, bool may_defer);
  FaultLog(const FaultLog&) = delete;
  FaultLog& operator=(const FaultLog&) = delete;

  Fault* record() const { return record_; }

  // Reads that are added here are completed by `raise`, and share its wait for the device.
  HostReads& reads() { return reads_; }

  // Throws if the call's own record holds a fault, which on CUDA waits for the stream. A fault in
  // the device's shared record is left for tsg.check_errors.
  void raise();

 private:
  HostReads reads_;
  Fault on_host_;  // a CPU's own record, or the copy of a GPU's
  Scratch<Fault> on_device_;
  Fault* record_;
};

}  // namespace tsg
