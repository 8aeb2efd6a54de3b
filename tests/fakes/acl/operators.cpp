// The three compute operators that the torch kernel needs, for libopapi.so. The wheel has no header for them:
// the signatures are those that torch_npu calls them with.
#include <cstring>
#include <functional>
#include <numeric>

#include "common.h"

namespace {

struct Tensor {
  std::vector<int64_t> sizes, strides;
  char* data;
  size_t width;

  int64_t count() const { return std::accumulate(sizes.begin(), sizes.end(), 1L, std::multiplies()); }
  char* element(int64_t number) const {
    int64_t offset = 0;
    for (size_t axis = sizes.size(); axis--; number /= sizes[axis]) offset += number % sizes[axis] * strides[axis];
    return data + offset * width;
  }
  bool contiguous() const { return element(count() - 1) == data + (count() - 1) * width; }
};

using Executor = std::function<void()>;

size_t width_of(aclDataType type) { return type == ACL_UINT8 ? 1 : type == ACL_INT32 ? 4 : type == ACL_INT64 ? 8 : 0; }

// CANN would take a strided `indexed` through a copy of all of it, so here that is refused.
aclError prepare_rows(Tensor indexed, int64_t axis, Tensor index, Tensor packed, bool gathers, uint64_t* workspace,
                      Executor** executor) {
  REQUIRE(axis == 0 && index.width == 8 && indexed.width && indexed.width == packed.width, ACL_ERROR_INVALID_PARAM);
  REQUIRE(indexed.contiguous() && packed.contiguous() && packed.sizes[0] == index.count(), ACL_ERROR_INVALID_PARAM);
  size_t row_bytes = indexed.count() / indexed.sizes[0] * indexed.width;
  *workspace = 0;
  *executor = new Executor([=] {
    for (int64_t row = 0; row < index.count(); row++) {
      char* there = indexed.data + *reinterpret_cast<int64_t*>(index.element(row)) * row_bytes;
      char* here = packed.data + row * row_bytes;
      memcpy(gathers ? here : there, gathers ? there : here, row_bytes);
    }
  });
  return ACL_SUCCESS;
}

aclError launch(Executor* executor, aclrtStream stream) {
  ENTER_ON_STREAM(stream);
  fake::enqueue(as_stream(stream), std::move(*executor));
  delete executor;
  return ACL_SUCCESS;
}

}  // namespace

extern "C" {

Tensor* aclCreateTensor(const int64_t* sizes, uint64_t axes, aclDataType type, const int64_t* strides, int64_t offset,
                        aclFormat, const int64_t*, uint64_t, char* storage) {
  return new Tensor{{sizes, sizes + axes}, {strides, strides + axes}, storage + offset * width_of(type), width_of(type)};
}

int aclDestroyTensor(Tensor* tensor) {
  delete tensor;
  return 0;
}

aclError aclnnIndexSelectGetWorkspaceSize(Tensor* self, int64_t axis, Tensor* index, Tensor* out, uint64_t* workspace,
                                          Executor** executor) {
  ENTER();
  return prepare_rows(*self, axis, *index, *out, true, workspace, executor);
}

aclError aclnnInplaceIndexCopyGetWorkspaceSize(Tensor* self, int64_t axis, Tensor* index, Tensor* source,
                                               uint64_t* workspace, Executor** executor) {
  ENTER();
  return prepare_rows(*self, axis, *index, *source, false, workspace, executor);
}

aclError aclnnInplaceCopyGetWorkspaceSize(Tensor* self, Tensor* source, uint64_t* workspace, Executor** executor) {
  ENTER();
  REQUIRE(self->sizes == source->sizes && self->width && self->width == source->width, ACL_ERROR_INVALID_PARAM);
  *workspace = 0;
  *executor = new Executor([into = *self, out_of = *source] {
    if (into.contiguous() && out_of.contiguous()) return void(memmove(into.data, out_of.data, into.count() * into.width));
    for (int64_t at = 0, count = into.count(); at < count; at++) memcpy(into.element(at), out_of.element(at), into.width);
  });
  return ACL_SUCCESS;
}

aclError aclnnIndexSelect(void*, uint64_t, Executor* executor, aclrtStream stream) { return launch(executor, stream); }
aclError aclnnInplaceIndexCopy(void*, uint64_t, Executor* executor, aclrtStream stream) { return launch(executor, stream); }
aclError aclnnInplaceCopy(void*, uint64_t, Executor* executor, aclrtStream stream) { return launch(executor, stream); }

}  // extern "C"
