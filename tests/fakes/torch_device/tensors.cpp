// The two things that a torch device cannot do from Python: give tensors a real address on a device of any
// type and index, and keep each thread's current device.
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

thread_local c10::DeviceIndex current_device = 0;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType kind;

  explicit Guard(c10::DeviceType kind) : kind(kind) {}
  c10::DeviceType type() const override { return kind; }
  c10::Device getDevice() const override { return {kind, current_device}; }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kind, std::exchange(current_device, device.index())};
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }  // Only autograd's threads read it.
  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return getStream(stream.device()); }
};

}  // namespace

extern "C" {

void register_guard(const char* type) {
  c10::DeviceType kind = c10::Device(type).type();
  c10::impl::DeviceGuardImplRegistrar(kind, new Guard(kind));
}

int get_device() { return current_device; }
void set_device(int device) { current_device = device; }

void move_to_device(c10::TensorImpl* tensor, const char* name, void* data, size_t size, void* owner,
                    c10::DeleterFnPtr release) {
  c10::Device device(name);
  c10::DataPtr pointer(data, owner, release, device);
  tensor->set_storage_keep_dtype(c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(pointer)));
  tensor->_change_backend_component_keys(device);
}

}  // extern "C"
