/* Checks a list of block ids. In Python that takes a fifth as long as copying small blocks does.
 *
 * kvhal/hal/plan.py has the contract, and repeats a check that fails here.
 * Raise the ABI version in both when it changes.
 */
#include <stdint.h>
#include <stdlib.h>

enum { SKIP = -1, INVALID = -1 };

int kvhal_abi_version(void) { return 1; }

int64_t kvhal_count_skips(const int64_t *ids, int64_t count, int64_t blocks, int distinct) {
    int64_t skips = 0, highest = 0;
    for (int64_t at = 0; at < count; at++) {
        if (ids[at] < SKIP || ids[at] >= blocks) return INVALID;
        skips += ids[at] == SKIP;
        if (ids[at] > highest) highest = ids[at];
    }
    if (!distinct) return skips;
    uint8_t *seen = calloc(highest / 8 + 1, 1);
    if (!seen) return INVALID;
    for (int64_t at = 0; at < count && skips != INVALID; at++) {
        if (ids[at] == SKIP) continue;
        if (seen[ids[at] / 8] >> ids[at] % 8 & 1) skips = INVALID;
        seen[ids[at] / 8] |= 1 << ids[at] % 8;
    }
    free(seen);
    return skips;
}
