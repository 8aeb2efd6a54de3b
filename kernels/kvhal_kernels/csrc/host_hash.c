/* Writes and scores the sign codes of kvhal/hal/sparse_kernel.py, which defines every array. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
enum { PLANES = 4, WORD_BITS = 32, LANES = 16, CACHE_LINE = 64, ROWS_AHEAD = 4 };

typedef struct {
    uint32_t *signs;
    uint16_t *scales, *means;
    int64_t rows, words, vectors; /* The vectors are a multiple of LANES. */
} Codes;

typedef struct {
    const float *values;
    const uint32_t *planes;
    const float *steps;
    int64_t groups, per_group;
} Queries;

/* The largest scale * (middle - distance) among a block's vectors. */
typedef float Peak(const uint32_t *signs, const uint16_t *scales, const uint32_t *planes, int64_t words,
                   int64_t vectors, float middle);
typedef float Dot(const float *values, const uint16_t *means, int64_t bits);

INLINE float widen(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint16_t narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE float dot_plain(const float *values, const uint16_t *means, int64_t bits) {
    float sums[LANES] = {0}, sum = 0;
    for (int64_t at = 0; at < bits; at += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += values[at + lane] * widen(means[at + lane]);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

INLINE float peak_plain(const uint32_t *signs, const uint16_t *scales, const uint32_t *planes, int64_t words,
                        int64_t vectors, float middle) {
    float best = -INFINITY;
    for (int64_t first = 0; first < vectors; first += LANES) {
        int32_t distances[LANES] = {0};
        for (int64_t word = 0; word < words; word++)
            for (int plane = 0; plane < PLANES; plane++) {
                const uint32_t *some = signs + word * vectors + first, bits = planes[word * PLANES + plane];
                for (int lane = 0; lane < LANES; lane++)
                    distances[lane] += __builtin_popcount(some[lane] ^ bits) << plane;
            }
        for (int lane = 0; lane < LANES; lane++) {
            float product = widen(scales[first + lane]) * (middle - (float)distances[lane]);
            best = product > best ? product : best;
        }
    }
    return best;
}

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const char *)start + at);
}

/* A query's planes take `stride` elements for each word. */
INLINE void score_with(Peak peak, Dot dot, int64_t stride, const Codes *codes, const Queries *queries,
                       const int32_t *rows, int64_t count, float *scores) {
    const int64_t words = codes->words, vectors = codes->vectors, bits = words * WORD_BITS;
    const float middle = ((1 << PLANES) - 1) / 2.0f * (float)bits;
    for (int64_t group = 0; group < queries->groups; group++, rows += count)
        for (int64_t at = 0; at < count; at++) {
            const int64_t row = rows[at], next = at + ROWS_AHEAD < count ? rows[at + ROWS_AHEAD] : -1;
            if (next >= 0 && next < codes->rows) {
                prefetch(codes->signs + next * words * vectors, 4 * words * vectors);
                prefetch(codes->scales + next * vectors, 2 * vectors);
                prefetch(codes->means + next * bits, 2 * bits);
            }
            const int64_t first = group * queries->per_group;
            for (int64_t query = first; query < first + queries->per_group; query++)
                scores[query * count + at] =
                    row < 0 || row >= codes->rows
                        ? -INFINITY
                        : dot(queries->values + query * bits, codes->means + row * bits, bits) +
                              queries->steps[query] *
                                  peak(codes->signs + row * words * vectors, codes->scales + row * vectors,
                                       queries->planes + query * words * stride, words, vectors, middle);
        }
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,fma")))

AVX2 INLINE __m256 widen_avx2(const uint16_t *halves) {
    const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)halves));
    return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
}

AVX2 INLINE float dot_avx2(const float *values, const uint16_t *means, int64_t bits) {
    __m256 sums = _mm256_setzero_ps();
    for (int64_t at = 0; at < bits; at += 8)
        sums = _mm256_fmadd_ps(_mm256_loadu_ps(values + at), widen_avx2(means + at), sums);
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps(sums, 1));
    four = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(four, _mm_movehdup_ps(four)));
}

/* AVX2 counts bits by byte shuffle, a nibble at a time. So each nibble of a query gets a table of its
   weighted distances from all 16 values, and one look-up serves the four planes. A word's tables are in this
   order of nibbles, two to a register. */
static const int NIBBLES[8] = {0, 4, 1, 5, 2, 6, 3, 7};

AVX2 INLINE void fill_tables(const uint32_t *planes, __m128i *tables) {
    const __m128i counts = _mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4);
    const __m128i values = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (int at = 0; at < 8; at++) {
        tables[at] = _mm_setzero_si128();
        for (int plane = 0; plane < PLANES; plane++) {
            const __m128i differ = values ^ _mm_set1_epi8((char)(planes[plane] >> 4 * NIBBLES[at] & 15));
            tables[at] = _mm_add_epi8(tables[at], _mm_slli_epi32(_mm_shuffle_epi8(counts, differ), plane));
        }
    }
}

/* Eight words as [their first bytes, their second bytes | their third, their fourth]. */
AVX2 INLINE __m256i by_byte(const uint32_t *signs) {
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m256i words = _mm256_loadu_si256((const void *)signs);
    const __m256i grouped = _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(order));
    return _mm256_permutevar8x32_epi32(grouped, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 INLINE __m256i look_up(const __m256i *tables, __m256i bytes) {
    const __m256i nibbles = _mm256_set1_epi8(15);
    return _mm256_add_epi8(_mm256_shuffle_epi8(tables[0], bytes & nibbles),
                           _mm256_shuffle_epi8(tables[1], _mm256_srli_epi32(bytes, 4) & nibbles));
}

AVX2 INLINE float peak_avx2(const uint32_t *signs, const uint16_t *scales, const uint32_t *planes,
                            int64_t words, int64_t vectors, float middle) {
    __m256 best = _mm256_set1_ps(-INFINITY);
    for (int64_t first = 0; first < vectors; first += LANES) {
        const __m256i *tables = (const void *)planes;
        __m256i sums = _mm256_setzero_si256();
        for (int64_t word = 0; word < words; word++, tables += 4) {
            const uint32_t *some = signs + word * vectors + first;
            const __m256i one = by_byte(some), other = by_byte(some + 8);
            /* Four nibbles' distances are at most 240. */
            const __m256i bytes = _mm256_add_epi8(look_up(tables, _mm256_unpacklo_epi64(one, other)),
                                                  look_up(tables + 2, _mm256_unpackhi_epi64(one, other)));
            sums = _mm256_add_epi16(sums, _mm256_cvtepu8_epi16(_mm256_castsi256_si128(bytes)));
            sums = _mm256_add_epi16(sums, _mm256_cvtepu8_epi16(_mm256_extracti128_si256(bytes, 1)));
        }
        const __m128i halves[2] = {_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)};
        for (int half = 0; half < 2; half++) {
            const __m256 distances = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(halves[half]));
            best = _mm256_max_ps(best, widen_avx2(scales + first + 8 * half) * (middle - distances));
        }
    }
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(best), _mm256_extractf128_ps(best, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
}

AVX2 static void score_avx2(const Codes *codes, const Queries *queries, const int32_t *rows, int64_t count,
                            float *scores) {
    const int64_t words = queries->groups * queries->per_group * codes->words;
    const int sums_fit = codes->words * WORD_BITS * ((1 << PLANES) - 1) <= UINT16_MAX;
    __m128i *tables = sums_fit ? aligned_alloc(CACHE_LINE, (size_t)words * 8 * sizeof *tables) : NULL;
    if (!tables) {
        score_with(peak_plain, dot_avx2, PLANES, codes, queries, rows, count, scores);
        return;
    }
    for (int64_t word = 0; word < words; word++)
        fill_tables(queries->planes + word * PLANES, tables + word * 8);
    Queries tabled = *queries;
    tabled.planes = (const void *)tables;
    score_with(peak_avx2, dot_avx2, 8 * sizeof *tables / 4, codes, &tabled, rows, count, scores);
    free(tables);
}

#define AVX512 __attribute__((target("avx2,fma,avx512f,avx512vpopcntdq")))

AVX512 INLINE float peak_avx512(const uint32_t *signs, const uint16_t *scales, const uint32_t *planes,
                                int64_t words, int64_t vectors, float middle) {
    __m512 best = _mm512_set1_ps(-INFINITY);
    for (int64_t first = 0; first < vectors; first += LANES) {
        __m512i distances = _mm512_setzero_si512();
        for (int64_t word = 0; word < words; word++)
            for (int plane = 0; plane < PLANES; plane++) {
                const __m512i differ = _mm512_loadu_si512(signs + word * vectors + first) ^
                                       _mm512_set1_epi32((int)planes[word * PLANES + plane]);
                const __m512i counts = _mm512_popcnt_epi32(differ);
                distances = _mm512_add_epi32(distances, _mm512_slli_epi32(counts, plane));
            }
        const __m512i halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(scales + first)));
        best = _mm512_max_ps(best, _mm512_castsi512_ps(_mm512_slli_epi32(halves, 16)) *
                                       (_mm512_set1_ps(middle) - _mm512_cvtepi32_ps(distances)));
    }
    return _mm512_reduce_max_ps(best);
}

AVX512 static void score_avx512(const Codes *codes, const Queries *queries, const int32_t *rows,
                                int64_t count, float *scores) {
    score_with(peak_avx512, dot_avx2, PLANES, codes, queries, rows, count, scores);
}
#endif

int kvhal_abi_version(void) { return 1; }

/* The paths that this processor runs are numbered from 0, the fastest last. Past them it gives NULL. */
const char *kvhal_path_name(int path) {
#if defined(__x86_64__)
    const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (path == 1 && avx2) return "avx2";
    if (path == 2 && avx2 && __builtin_cpu_supports("avx512vpopcntdq")) return "avx512vpopcntdq";
#endif
    return path == 0 ? "portable" : NULL;
}

void kvhal_score(const Codes *codes, const Queries *queries, const int32_t *rows, int64_t count,
                 float *scores, int path) {
#if defined(__x86_64__)
    if (path) {
        (path == 1 ? score_avx2 : score_avx512)(codes, queries, rows, count, scores);
        return;
    }
#endif
    (void)path;
    score_with(peak_plain, dot_plain, PLANES, codes, queries, rows, count, scores);
}

/* `mean` is room for one vector. */
void kvhal_encode(const Codes *codes, const float *blocks, const int32_t *rows, int64_t count,
                  float *restrict mean) {
    const int64_t words = codes->words, vectors = codes->vectors, bits = words * WORD_BITS;
    uint32_t bit_values[WORD_BITS];
    for (int bit = 0; bit < WORD_BITS; bit++) bit_values[bit] = (uint32_t)1 << bit;
    for (int64_t at = 0; at < count; at++, blocks += vectors * bits) {
        const int64_t row = rows[at];
        if (row < 0 || row >= codes->rows) continue;
        memset(mean, 0, (size_t)bits * sizeof *mean);
        for (int64_t vector = 0; vector < vectors; vector++)
            for (int64_t bit = 0; bit < bits; bit++) mean[bit] += blocks[vector * bits + bit];
        for (int64_t bit = 0; bit < bits; bit++)
            codes->means[row * bits + bit] = narrow(mean[bit] /= (float)vectors);
        for (int64_t vector = 0; vector < vectors; vector++) {
            float sizes[WORD_BITS] = {0};
            for (int64_t word = 0; word < words; word++) {
                const float *values = blocks + vector * bits + word * WORD_BITS;
                uint32_t signs = 0;
                for (int bit = 0; bit < WORD_BITS; bit++) {
                    const float difference = values[bit] - mean[word * WORD_BITS + bit];
                    signs |= -(uint32_t)(difference > 0) & bit_values[bit];
                    sizes[bit] += fabsf(difference);
                }
                codes->signs[(row * words + word) * vectors + vector] = signs;
            }
            for (int half = WORD_BITS / 2; half; half /= 2)
                for (int bit = 0; bit < half; bit++) sizes[bit] += sizes[bit + half];
            codes->scales[row * vectors + vector] = narrow(sizes[0] / (float)bits);
        }
    }
}
