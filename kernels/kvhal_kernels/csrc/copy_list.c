/* Lists a plan's copies for a vendor's copy engine, and queues them one by one where it takes no batch.
 * It includes no vendor's header and touches no copied byte.
 *
 * copy_engines.py mirrors these functions. Raise the ABI version in both whenever one changes.
 */
#include <stddef.h>

#include "host_copy.h"

#define COPY_LIST_ABI_VERSION 1

int kvhal_abi_version(void) { return 100 * KVHAL_ABI_VERSION + COPY_LIST_ABI_VERSION; }

struct list {
    int64_t *on_device, *on_host, *sizes;
    int64_t count;
    int64_t sealed;      /* No entry before this one may grow. */
    const int64_t *cut;  /* The next address at which two registrations meet. */
};

static void add(struct list *list, int64_t on_device, int64_t on_host, int64_t size) {
    while (size > 0) {
        for (; *list->cut <= on_host; list->cut++) list->sealed = list->count;
        int64_t part = size < *list->cut - on_host ? size : *list->cut - on_host;
        int64_t last = list->count - 1;
        if (last >= list->sealed && list->on_device[last] + list->sizes[last] == on_device &&
            list->on_host[last] + list->sizes[last] == on_host) {
            list->sizes[last] += part;
        } else {
            list->on_device[list->count] = on_device;
            list->on_host[list->count] = on_host;
            list->sizes[list->count++] = part;
        }
        on_device += part, on_host += part, size -= part;
    }
}

/* Runs that follow each other on both sides become one entry, and no entry crosses one of `cuts`: host
 * addresses in rising order that end with INT64_MAX. Each array needs room for every run, and for every cut in
 * every slot. Returns the number of entries. */
int64_t kvhal_list_copies(const struct kvhal_plan *plan, const int64_t *cuts, int64_t *on_device,
                          int64_t *on_host, int64_t *sizes) {
    struct list list = {.on_device = on_device, .on_host = on_host, .sizes = sizes};
    for (int64_t slot = 0; slot < plan->slot_count; slot++) {
        const int64_t *ids = plan->block_ids + slot * plan->blocks_per_slot;
        int64_t packed = (intptr_t)plan->host + plan->slot_offsets[slot];
        list.cut = cuts;
        for (const struct kvhal_pages *pages = plan->pages; pages < plan->pages + plan->page_count; pages++) {
            list.sealed = list.count; /* Two pages may be two allocations, which no one copy may span. */
            for (int64_t place = 0; place < plan->blocks_per_slot; place++) {
                for (int64_t run = 0; run < pages->repeat; run++, packed += pages->run_bytes) {
                    int64_t offset = ids[place] * pages->block_stride + run * pages->inner_stride;
                    if (ids[place] >= 0) add(&list, (intptr_t)pages->base + offset, packed, pages->run_bytes);
                }
            }
        }
    }
    return list.count;
}

/* The arguments that a vendor's plain asynchronous copy takes. */
enum form { INFERRED_KIND, WITH_KIND, WITH_ROOM_AND_KIND };
typedef int inferred_kind(void *target, const void *source, size_t size, void *stream);
typedef int with_kind(void *target, const void *source, size_t size, int kind, void *stream);
typedef int with_room_and_kind(void *target, size_t room, const void *source, size_t size, int kind, void *stream);

/* Returns the first status that is not 0, and queues nothing after it. */
int kvhal_copy_each(void (*copy)(void), int form, int kind, void *const *targets, void *const *sources,
                    const size_t *sizes, size_t count, void *stream) {
    int status = 0;
    for (size_t at = 0; at < count && !status; at++) {
        void *target = targets[at], *source = sources[at];
        size_t size = sizes[at];
        status = form == INFERRED_KIND ? ((inferred_kind *)copy)(target, source, size, stream)
                 : form == WITH_KIND   ? ((with_kind *)copy)(target, source, size, kind, stream)
                                       : ((with_room_and_kind *)copy)(target, size, source, size, kind, stream);
    }
    return status;
}
