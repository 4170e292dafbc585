// Streams and events, and the registration of all parts with torch.
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pybind11/stl.h>
#include <torch/library.h>

#include "collectives.h"

namespace standin {
struct Event { Clock clock; int asked = 0; };
constexpr int POLLS = 100;  // The device is as slow as it may be, but a loop that polls an event must end.

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(Device d, c10::StreamId id) { return Stream(Stream::UNSAFE, resolve(d), id); }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }
  c10::DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(TYPE, current_device); }
  void setDevice(Device d) const override { TORCH_CHECK(d.index() < DEVICES, "invalid device ordinal"); uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { current_device = resolve(d).index(); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Stream getStream(Device d) const override { return stream(d, current_streams[resolve(d).index()]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int priority) const override {  // two pools of 32, as CUDA's
    static std::atomic<int> drawn[2];
    return stream(d, 1 + 32 * (priority < 0) + drawn[priority < 0]++ % 32);
  }
  Stream getStreamFromGlobalPool(Device d, bool high) const override { return getNewStream(d, -high); }
  Stream exchangeStream(Stream s) const override { return stream(s.device(), std::exchange(current_streams[s.device_index()], s.id())); }

  void record(void** handle, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    if (!*handle) *handle = new Event;
    event(*handle) = {timeline.mark(lane_of(s))};
  }
  void destroyEvent(void* handle, DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }
  void block(void* handle, const Stream& s) const override { if (handle) timeline.order(lane_of(s), event(handle).clock); }
  bool queryEvent(void* handle) const override {
    if (!handle || timeline.is_finished(event(handle).clock)) return true;
    return ++event(handle).asked > POLLS && poll(event(handle).clock);
  }
  bool queryStream(const Stream& s) const override { return poll(timeline.mark(lane_of(s))); }
  static bool poll(const Clock& clock) { return timeline.could_be_finished(clock) && (timeline.finish(clock), true); }
  void synchronizeEvent(void* handle) const override { if (handle) timeline.finish(event(handle).clock, "event"); }
  void synchronizeStream(const Stream& s) const override { timeline.finish(timeline.mark(lane_of(s)), "stream"); }
  void synchronizeDevice(DeviceIndex index) const override {
    timeline.finish(is_own(resolve(Device(TYPE, index))) ? timeline.everything() : Clock(), "device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& s) const override { memory.recordStream(data, s); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Random>(resolve(Device(TYPE, index))); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::has(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = memory.allocate(bytes);
    if (int64_t kept = std::min(bytes, storage.nbytes())) {
      block_on(timeline.enqueue(current_lane(storage.device()), "resize", {{&block_of(storage), 0, kept, false}}).after);
      memory.copy_data(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

torch::Library& library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void install_autocast() {  // with CUDA's lists
  using namespace at;
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  auto& m = library("aten", DispatchKey::AutocastPrivateUse1);
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FP32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FP32_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
}

void install(const std::vector<std::string>& computing, const std::vector<std::string>& viewing) {
  c10::SetAllocator(TYPE, &memory);
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  pthread_atfork(nullptr, nullptr, [] { in_bad_fork = used.load(); });
  auto& aten = library("aten", KEY);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("set_", set_empty).impl("copy_", copy);
  aten.impl("record_stream", record_stream).impl("native_dropout", dropout).impl("histc", histc);
  aten.impl("_has_compatible_shallow_copy_type", can_share_identity);
  library("aten", c10::DispatchKey::AutogradPrivateUse1).impl("_has_compatible_shallow_copy_type", can_share_identity);
  for (auto& name : computing) aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  for (auto& name : viewing) aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_in_place>());
  install_autocast();
}
}  // namespace standin

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace standin;
  module.def("install", install);
  module.def("default_generator", default_generator);
  module.def("counts", [] { return timeline.counts(); });
  module.def("check_uploads", [] { timeline.land([](const Transfer& transfer) { return !transfer.to_host; }); });
  module.def("in_bad_fork", [] { return in_bad_fork.load(); });
  module.def("set_capacity", [](int64_t bytes) { return capacity.exchange(bytes); });
  module.def("collectives", [](c10::intrusive_ptr<c10d::Backend> gloo) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Collectives>(gloo);
  });
}
