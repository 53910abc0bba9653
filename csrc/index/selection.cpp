#include "index/selection.h"

#include "launch.h"

namespace tsg {

Selection::Selection(const Context& context, int64_t size)
    : context_(&context), size_(size), before_(context.scratch<int64_t>(size + 1)) {}

void Selection::number() {
  zero_bytes(*context_, marks() + size_, sizeof(int64_t));
  exclusive_scan(*context_, marks(), size_ + 1);
  bound_ = waits_to_read() ? size_ : read_value(*context_, count());
}

Scratch<int64_t> Selection::take(const int64_t* values) const {
  const auto memory = context_->scratch<int64_t>(bound_);
  int64_t* kept = memory.get();
  const int64_t* before = marks();
  const int64_t* total = count();
  const int64_t bound = bound_;
  for_each(*context_, size_, [=] TSG_HOST_DEVICE(int64_t i) {
    if (before[i + 1] > before[i]) {
      kept[before[i]] = values[i];
    }
    if (i < bound && i >= *total) {
      kept[i] = 0;
    }
  });
  return memory;
}

}  // namespace tsg
