/* Gather and scatter between pages and packed slots, both in memory that the CPU addresses.
 *
 * c_plan.py and native.py mirror these declarations. Raise the ABI version here, in native.py and in
 * copy_engines.py whenever one changes.
 */
#ifndef KVHAL_HOST_COPY_H
#define KVHAL_HOST_COPY_H

#include <stdint.h>

#define KVHAL_ABI_VERSION 2

/* Run r of block b is the run_bytes at base + b * block_stride + r * inner_stride. */
struct kvhal_pages {
    uint8_t *base;
    int64_t block_stride, run_bytes, repeat, inner_stride;
    int64_t start; /* The bytes that earlier pages hold of one block. */
};

/* A CopyPlan, which the caller has checked. A negative block id is skipped. */
struct kvhal_plan {
    const struct kvhal_pages *pages;
    const int64_t *block_ids;
    const int64_t *slot_offsets;
    uint8_t *host;
    int64_t page_count, slot_count, blocks_per_slot, to_host;
};

int kvhal_abi_version(void);

/* The name of a way of copying that this processor runs, or NULL past the last.
 * Path 0 uses ordinary stores and runs anywhere. Each later one is wider, and bypasses the cache. */
const char *kvhal_path_name(int path);

/* The state of one copy, which the caller keeps in place until the copy has ended. */
struct kvhal_job;
int kvhal_job_bytes(void);

/* Carries out the plan by a path that has a name, on at most `threads` threads. It cannot fail. Returns how
 * many threads it has: several work in the background, and one may be the caller's. */
int kvhal_begin_copy(struct kvhal_job *job, const struct kvhal_plan *plan, int path, int threads);

/* Whether the copy has ended within the timeout, which is under a second. Every byte is then visible. */
int kvhal_await_copy(struct kvhal_job *job, int timeout_ns);

#endif
