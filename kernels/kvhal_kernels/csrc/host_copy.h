/* Gather and scatter between pages and packed slots, both in memory that the CPU addresses.
 *
 * c_plan.py and native.py mirror these declarations. Raise the ABI version here, in native.py and in
 * copy_engines.py whenever one changes.
 */
#ifndef KVHAL_HOST_COPY_H
#define KVHAL_HOST_COPY_H

#include <stdint.h>

#define KVHAL_ABI_VERSION 1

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

/* Carries out the plan by a path that has a name, on at most `threads` threads, the caller's among them.
 * It cannot fail, and every byte is visible when it returns. Returns how many threads it had. */
int kvhal_copy(const struct kvhal_plan *plan, int path, int threads);

#endif
