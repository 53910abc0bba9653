#include "device/faults.h"

#include <mutex>
#include <unordered_set>

#include "device/device.h"

namespace tsg {

void Finding::raise() const {
  if (complaint != nullptr) {
    fail(name, complaint);
  }
  if (demand == Demand::kRoom) {
    throw std::runtime_error(
        join("a hash table is full: ", value, " new key(s) need a row, but max_rows is ", limit,
             ", of which ", previous,
             " are free. Call evict, or raise max_rows or min_count, or pass when_full='skip' to "
             "leave such keys untrained"));
  }
  if (objection != nullptr) {
    fail(name, " has the weight ", weight, " in row ", position, ", ", objection);
  }
  const bool is_offsets = demand == Demand::kOffsets || demand == Demand::kOffsetsWithLast;
  if (!is_offsets && (value < 0 || value >= limit)) {
    const std::string range = feature == nullptr
                                  ? limit_name
                                  : join("the table of feature ", feature, ", at position ",
                                         position_in_feature, " of that feature's ids");
    fail_out_of_range(name, position, value, limit, range.c_str());
  }
  const std::string subject = join(name, "[", position, "] = ", value);
  require(position > 0 || value == 0, subject, ", but must be 0");
  require(position == 0 || value >= previous, subject, " is below the ", previous,
          " before it, but the values must not decrease");
  fail(subject, value > limit ? " is past" : " ends short of", " the number of ", limit_name, ", ",
       limit);
}

const char* lasting(const std::string& text) {
  static std::mutex mutex;
  static auto* const texts = new std::unordered_set<std::string>;
  const std::scoped_lock lock(mutex);
  return texts->insert(text).first->c_str();
}

FaultLog::FaultLog(const Context& context, bool may_defer)
    : reads_(context), record_(may_defer ? context.status() : nullptr) {
  if (record_ == nullptr && waits_to_read()) {
    on_device_ = zeroed<Fault>(context, 1);
    record_ = on_device_.get();
  } else if (record_ == nullptr) {
    record_ = &on_host_;
  }
}

void FaultLog::raise() {
  if (on_device_ != nullptr) {
    reads_.add(&on_host_, on_device_.get());
  }
  reads_.finish();
  if (on_host_.claims != 0) {
    on_host_.first.raise();
  }
}

}  // namespace tsg
