/* Encodes the blocks on standard input, scores them for one query, and writes the signs and the scores. */

#include <stdio.h>

#include "host_hash.c"

enum { ROWS = 3, WORDS = 3, VECTORS = 32, BITS = WORDS * WORD_BITS };

int main(void) {
    static struct {
        float blocks[ROWS * VECTORS * BITS], values[BITS], step;
        uint32_t planes[WORDS * PLANES];
    } given;
    static uint32_t signs[ROWS * WORDS * VECTORS];
    static uint16_t scales[ROWS * VECTORS], means[ROWS * BITS];
    static float mean[BITS], scores[ROWS];
    const int32_t rows[ROWS] = {0, 1, 2};
    const Codes codes = {signs, scales, means, ROWS, WORDS, VECTORS};
    if (fread(&given, sizeof given, 1, stdin) != 1 || kvhal_path_name(1)) return 1;
    kvhal_encode(&codes, given.blocks, rows, ROWS, mean);
    kvhal_score(&codes, &(Queries){given.values, given.planes, &given.step, 1, 1}, rows, ROWS, scores, 0);
    return !fwrite(signs, sizeof signs, 1, stdout) || !fwrite(scores, sizeof scores, 1, stdout);
}
