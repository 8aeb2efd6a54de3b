/* Runs one plan through host_copy.c.
 *
 * Standard input: the figures below as 64-bit integers, then device memory, then host memory.
 * Standard output: both memories afterwards. Standard error: the paths on offer, and the threads that ran.
 */
#include <stdio.h>
#include <stdlib.h>

#include "host_copy.h"

static void *take(size_t bytes) {
    void *data = malloc(bytes);
    if (!data || fread(data, 1, bytes, stdin) != bytes) exit(2);
    return data;
}

int main(void) {
    struct {
        int64_t threads, to_host, device_bytes, host_bytes, page_count, slot_count, blocks_per_slot;
    } *head = take(sizeof *head);
    struct kvhal_pages *pages = take(head->page_count * sizeof *pages); /* Each base is an offset so far. */
    struct kvhal_plan plan = {
        .pages = pages,
        .page_count = head->page_count,
        .slot_count = head->slot_count,
        .blocks_per_slot = head->blocks_per_slot,
        .to_host = head->to_host,
    };
    plan.block_ids = take(plan.slot_count * plan.blocks_per_slot * sizeof(int64_t));
    plan.slot_offsets = take(plan.slot_count * sizeof(int64_t));
    uint8_t *device = take(head->device_bytes);
    plan.host = take(head->host_bytes);
    for (int64_t at = 0; at < plan.page_count; at++) pages[at].base = device + (uintptr_t)pages[at].base;

    int paths = 0;
    while (kvhal_path_name(paths)) fprintf(stderr, "%s ", kvhal_path_name(paths++));
    struct kvhal_job *job = malloc(kvhal_job_bytes());
    fprintf(stderr, "%d", kvhal_begin_copy(job, &plan, paths - 1, head->threads));
    while (!kvhal_await_copy(job, 1000000)) continue;
    fwrite(device, 1, head->device_bytes, stdout);
    fwrite(plan.host, 1, head->host_bytes, stdout);
    return 0;
}
