// Streams and events.
#include "common.h"

aclError aclrtCreateStream(aclrtStream* stream) {
  ENTER_ON_DEVICE();
  *stream = fake::create_stream(thread_device);
  return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }
aclError aclrtDestroyStream(aclrtStream) { return ACL_SUCCESS; }
aclError aclrtDestroyStreamForce(aclrtStream) { return ACL_SUCCESS; }

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  ENTER_ON_STREAM(stream);
  *status = fake::query(as_stream(stream)) ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  ENTER_ON_STREAM(stream);
  fake::synchronize(as_stream(stream));
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) { return aclrtSynchronizeStream(stream); }

aclError aclrtSynchronizeDevice() {
  ENTER_ON_DEVICE();
  fake::synchronize_all();
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags) {
  ENTER_ON_DEVICE();
  REQUIRE(!(flags & ACL_EVENT_IPC) || flags == ACL_EVENT_IPC, ACL_ERROR_RT_PARAM_INVALID);
  *event = fake::create_event(flags & ACL_EVENT_IPC);
  return ACL_SUCCESS;
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flags) { return aclrtCreateEventExWithFlag(event, flags); }

aclError aclrtDestroyEvent(aclrtEvent event) {
  ENTER();
  fake::destroy(as_event(event));
  return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  ENTER_ON_STREAM(stream);
  fake::record(as_event(event), as_stream(stream));
  return ACL_SUCCESS;
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  ENTER_ON_STREAM(stream);
  fake::wait(as_stream(stream), as_event(event));
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  ENTER_ON_DEVICE();
  // Unlike CUDA's, an event that was never recorded is not ready.
  bool complete = fake::was_recorded(as_event(event)) && fake::query(as_event(event));
  *status = complete ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  ENTER_ON_DEVICE();
  fake::synchronize(as_event(event));
  return ACL_SUCCESS;
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  ENTER_ON_DEVICE();
  *milliseconds = fake::milliseconds_between(as_event(start), as_event(end));
  return ACL_SUCCESS;
}

aclError aclrtIpcGetEventHandle(aclrtEvent event, aclrtIpcEventHandle* handle) {
  ENTER_ON_DEVICE();
  REQUIRE(fake::export_event(as_event(event), handle->reserved), ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}

aclError aclrtIpcOpenEventHandle(aclrtIpcEventHandle handle, aclrtEvent* event) {
  ENTER_ON_DEVICE();
  REQUIRE(*event = fake::open_event(handle.reserved), ACL_ERROR_RT_PARAM_INVALID);
  return ACL_SUCCESS;
}
