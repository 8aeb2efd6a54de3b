// Start-up, versions, errors, devices and contexts.
#include <unistd.h>

#include <cstring>
#include <utility>

#include "common.h"

const char* const fake::visible_variable = "ASCEND_RT_VISIBLE_DEVICES";
thread_local int thread_device = -1;
static thread_local aclError last_error = ACL_SUCCESS;
static thread_local char last_message[256];

aclError failure(aclError status, const char* function, const char* why) {
  snprintf(last_message, sizeof last_message, "%s refused: %s", function, why);
  return last_error = status;
}

const char* aclGetRecentErrMsg() {
  static thread_local char message[sizeof last_message];
  strcpy(message, last_message);
  last_message[0] = 0;
  return message;
}

aclError aclrtPeekAtLastError(aclrtLastErrLevel) { return last_error; }
aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, ACL_SUCCESS); }

static std::string version_of(bool driver) {
  return driver ? fake::text("driver_version", "26.0.0") : fake::text("cann_version", "9.0.0");
}

aclError aclsysGetCANNVersion(aclCANNPackageName name, aclCANNPackageVersion* version) {
  *version = {};
  strcpy(version->version, version_of(name == ACL_PKG_NAME_DRIVER).c_str());
  return ACL_SUCCESS;
}

aclError aclsysGetVersionStr(char* package, char* version) {
  strcpy(version, version_of(strcasecmp(package, "driver") == 0).c_str());
  return ACL_SUCCESS;
}

const char* aclrtGetSocName() {
  static thread_local char name[64];
  return strcpy(name, fake::text("soc", "Ascend910B3").c_str());
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  ENTER();
  *count = fake::device_count();
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
  ENTER();
  REQUIRE(device >= 0 && device < fake::device_count(), ACL_ERROR_RT_INVALID_DEVICEID);
  thread_device = device;
  return ACL_SUCCESS;
}

// torch_npu asks this to learn whether the thread has a context, so "no" leaves no error behind.
aclError aclrtGetDevice(int32_t* device) {
  if (thread_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *device = thread_device;
  return ACL_SUCCESS;
}

// A context is its device's index plus one.
aclError aclrtGetCurrentContext(aclrtContext* context) {
  ENTER_ON_DEVICE();
  *context = reinterpret_cast<aclrtContext>(thread_device + 1L);
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return aclrtSetDevice(reinterpret_cast<intptr_t>(context) - 1);
}

aclError aclrtDeviceGetUuid(int32_t device, aclrtUuid* uuid) {
  ENTER();
  memset(uuid->bytes, fake::number("zero_uuid", 0) ? 0 : 0x10 + fake::card_of(device), sizeof uuid->bytes);
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr attribute, int64_t* value) {
  *value = attribute == ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE ? fake::total_bytes()
           : attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM     ? 40
                                                           : 20;
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo info, int64_t* value) {
  *value = info == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 40 : 20;
  return ACL_SUCCESS;
}

aclError aclrtDeviceGetBareTgid(int32_t* process) {
  *process = getpid();
  return ACL_SUCCESS;
}

aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t, int32_t) {
  *can = 0;
  return ACL_SUCCESS;
}

aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) {
  *value = 0;
  return ACL_SUCCESS;
}

aclError aclrtCtxGetSysParamOpt(aclSysParamOpt option, int64_t* value) { return aclrtGetSysParamOpt(option, value); }

// Steps and settings that change nothing here.
aclError aclInit(const char*) { return ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }
aclError aclrtResetDevice(int32_t) { return ACL_SUCCESS; }
aclError aclrtSetSysParamOpt(aclSysParamOpt, int64_t) { return ACL_SUCCESS; }
aclError aclrtCtxSetSysParamOpt(aclSysParamOpt, int64_t) { return ACL_SUCCESS; }
aclError aclSetCompileopt(aclCompileOpt, const char*) { return ACL_SUCCESS; }
aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode) { return ACL_SUCCESS; }
aclError aclrtSetOpWaitTimeout(uint32_t) { return ACL_SUCCESS; }
aclError aclrtSetOpExecuteTimeOut(uint32_t) { return ACL_SUCCESS; }
aclError aclrtSetStreamFailureMode(aclrtStream, uint64_t) { return ACL_SUCCESS; }
aclError aclrtSetStreamOverflowSwitch(aclrtStream, uint32_t) { return ACL_SUCCESS; }
void aclAppLog(aclLogLevel, const char*, const char*, uint32_t, const char*, ...) {}
