// The functions here are defined against the vendor's declarations, so a wrong signature does not compile.
#pragma once

#include <acl/acl.h>
#include <acl/acl_op_compiler.h>
#include <acl/error_codes/rt_error_codes.h>

#include "../runtime/runtime.h"

// The calling thread's device, or -1 while it has no context.
extern thread_local int thread_device;

// Leaves the status behind as the thread's last error, as ACL does.
aclError failure(aclError status, const char* function, const char* why);

#define REQUIRE(condition, status) \
  if (!(condition)) return failure(status, __func__, #condition)
#define ENTER() \
  if (aclError injected = fake::enter(__func__)) return failure(injected, __func__, "injected fault")
#define ENTER_ON_DEVICE() \
  ENTER();                \
  REQUIRE(thread_device >= 0, ACL_ERROR_RT_CONTEXT_NULL)
#define ENTER_ON_STREAM(stream)                                  \
  ENTER_ON_DEVICE();                                             \
  REQUIRE(fake::is_stream(stream), ACL_ERROR_RT_PARAM_INVALID); \
  REQUIRE(fake::device_of(as_stream(stream)) == thread_device, ACL_ERROR_RT_STREAM_CONTEXT)

inline fake::Stream* as_stream(aclrtStream stream) { return static_cast<fake::Stream*>(stream); }
inline fake::Event* as_event(aclrtEvent event) { return static_cast<fake::Event*>(event); }
