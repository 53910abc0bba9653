// One call of an op: turns tensors into checked views, and lends kernels torch's memory, threads
// and stream. The ops/ folder is compiled once for each device, and is the only user of torch.
#pragma once

#include "device/context.h"
#include "ops/tensors.h"

namespace tsg {

class Call final : public Context {
 public:
  // Runs on the device of `tensor`, which every other argument must share.
  Call(Name name, const Tensor& tensor);

  // Each of these methods checks an argument, and copies it only if a kernel cannot read it in
  // place.
  Indices indices(Name name, const Tensor& tensor);  // of any shape
  Indices index_vector(Name name, const Tensor& tensor);
  Matrix table(Name name, const Tensor& tensor);                       // any column stride
  Matrix rows(Name name, const Tensor& tensor, int64_t row_dims = 1);  // contiguous rows
  Matrix float_rows(Name name, const Tensor& tensor, int64_t row_dims = 1);
  const void* gains(Name name, const Tensor& tensor, DType dtype);  // in the sum type of `dtype`
  Tensor contiguous(Name name, const Tensor& tensor);

  void require_usable(Name name, const Tensor& tensor) const;

  Tensor empty(const Shape& shape, ScalarType type, bool on_host = false) const;
  Tensor copy(const Tensor& tensor, ScalarType type) const;
  Tensor converted(const Tensor& tensor, ScalarType type);  // a copy that lasts as long as the call

  int64_t num_threads() const override;
  void run_workers(int64_t count, const std::function<void(int64_t)>& worker) const override;
  void* stream() const override { return stream_; }
  Fault* status() const override;

 private:
  std::shared_ptr<void> obtain(int64_t count, int64_t element_bytes) const override;

  Name first_name_;
  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  bool is_cpu_ = true;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  void* stream_ = nullptr;
  std::vector<Tensor> copies_;
};

}  // namespace tsg
