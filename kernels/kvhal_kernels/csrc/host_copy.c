#define _GNU_SOURCE
#include "host_copy.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

enum {
    LINE = 64,
    PIECE = 4096,
    WAYS = 4,
    SHORTEST_STREAMED_RUN = 4 * LINE,
    CLAIM_BYTES = 1 << 20,
    MOST_THREADS = 64,
};

struct piece {
    uint8_t *to;
    const uint8_t *from;
    size_t bytes;
};

typedef void stream_fn(const struct piece *pieces);

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

#if defined(__x86_64__)
#include <immintrin.h>

#define DEFINE_STREAM(name, isa, vector, load, store)                                                      \
    __attribute__((target(isa))) static void name(const struct piece *pieces) {                            \
        for (size_t at = 0; at < PIECE; at += LINE)                                                        \
            for (int way = 0; way < WAYS; way++) {                                                         \
                const struct piece *now = &pieces[way], *next = &pieces[WAYS + way];                       \
                if (at < next->bytes) __builtin_prefetch(next->from + at, 0, 2);                           \
                if (at < now->bytes)                                                                       \
                    for (size_t part = at; part < at + LINE; part += sizeof(vector))                       \
                        store((vector *)(now->to + part), load((const vector *)(now->from + part)));       \
            }                                                                                              \
    }

DEFINE_STREAM(stream_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)
DEFINE_STREAM(stream_avx2, "avx2", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
DEFINE_STREAM(stream_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)

static int path_count(void) {
    return !__builtin_cpu_supports("avx2") ? 2 : !__builtin_cpu_supports("avx512f") ? 3 : 4;
}

static void fence(void) { _mm_sfence(); }
#else
static int path_count(void) { return 1; }
static void fence(void) {}
#endif

static const struct {
    const char *name;
    stream_fn *stream;
} paths[] = {
    {"portable", NULL},
#if defined(__x86_64__)
    {"sse2", stream_sse2},
    {"avx2", stream_avx2},
    {"avx512", stream_avx512},
#endif
};

struct queue {
    stream_fn *stream;
    int count;
    struct piece pieces[2 * WAYS];
};

static void advance(struct queue *queue) {
    queue->stream(queue->pieces);
    memcpy(queue->pieces, queue->pieces + WAYS, WAYS * sizeof(struct piece));
    memset(queue->pieces + WAYS, 0, WAYS * sizeof(struct piece));
    queue->count -= WAYS;
}

static void copy_run(struct queue *queue, uint8_t *to, const uint8_t *from, size_t bytes) {
    if (!queue->stream || bytes < SHORTEST_STREAMED_RUN) {
        memcpy(to, from, bytes);
        return;
    }
    size_t at = -(uintptr_t)to % LINE, end = bytes - (bytes - at) % LINE;
    if (at) memcpy(to, from, at);
    if (end < bytes) memcpy(to + end, from + end, bytes - end);
    for (; at < end; at += PIECE) {
        queue->pieces[queue->count++] = (struct piece){to + at, from + at, smaller(PIECE, end - at)};
        if (queue->count == 2 * WAYS) advance(queue);
    }
}

struct job {
    const struct kvhal_plan *plan;
    stream_fn *stream;
    int64_t items, items_per_claim;
    atomic_int_fast64_t claimed;
};

static void copy_item(const struct kvhal_plan *plan, int64_t item, struct queue *queue) {
    int64_t place = item % plan->blocks_per_slot, row = item / plan->blocks_per_slot;
    int64_t slot = row / plan->page_count, id = plan->block_ids[slot * plan->blocks_per_slot + place];
    if (id < 0) return;
    const struct kvhal_pages *pages = &plan->pages[row % plan->page_count];
    uint8_t *packed = plan->host + plan->slot_offsets[slot] + plan->blocks_per_slot * pages->start +
                      place * pages->repeat * pages->run_bytes;
    for (int64_t run = 0; run < pages->repeat; run++, packed += pages->run_bytes) {
        uint8_t *paged = pages->base + id * pages->block_stride + run * pages->inner_stride;
        copy_run(queue, plan->to_host ? packed : paged, plan->to_host ? paged : packed, pages->run_bytes);
    }
}

static void *work(void *shared) {
    struct job *job = shared;
    struct queue queue = {.stream = job->stream};
    int64_t item;
    while ((item = atomic_fetch_add(&job->claimed, job->items_per_claim)) < job->items)
        for (int64_t end = smaller(item + job->items_per_claim, job->items); item < end; item++)
            copy_item(job->plan, item, &queue);
    while (queue.count > 0) advance(&queue);
    fence();
    return NULL;
}

static int allowed_cpus(void) {
    cpu_set_t set[8];
    return sched_getaffinity(0, sizeof set, set) ? 1 : CPU_COUNT_S(sizeof set, set);
}

int kvhal_abi_version(void) { return KVHAL_ABI_VERSION; }

const char *kvhal_path_name(int path) { return path >= 0 && path < path_count() ? paths[path].name : NULL; }

int kvhal_copy(const struct kvhal_plan *plan, int path, int threads) {
    const struct kvhal_pages *last = &plan->pages[plan->page_count - 1];
    int64_t block_bytes = last->start + last->repeat * last->run_bytes;
    struct job job = {
        .plan = plan,
        .stream = paths[path].stream,
        .items = plan->slot_count * plan->page_count * plan->blocks_per_slot,
        .items_per_claim = 1 + CLAIM_BYTES * plan->page_count / block_bytes,
    };
    pthread_t helpers[MOST_THREADS - 1];
    int wanted = threads > 1 ? smaller(smaller(threads, allowed_cpus()), MOST_THREADS) - 1 : 0, started = 0;
    while (started < wanted && !pthread_create(&helpers[started], NULL, work, &job)) started++;
    work(&job);
    for (int helper = 0; helper < started; helper++) pthread_join(helpers[helper], NULL);
    return 1 + started;
}
