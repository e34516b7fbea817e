/* The inner loops, once per instruction set. All versions give the same bytes. */
#ifndef THREADLOADER_SIMD_H
#define THREADLOADER_SIMD_H

#include "geometry.h"

/* Pillow's weights have 22 fractional bits. Keeping all of them keeps its exact pixels. */
#define WEIGHT_BITS 22
#define WEIGHT_LOW_BITS 8

/* The weights of two neighbouring rows, cut in halves that fit a 16-bit multiplier. */
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

/* One output row is the weighted sum of `count` input rows from `first` on. */
typedef struct {
    int first, count;
    const WeightPair *pairs; /* an odd count is filled up with a zero weight */
} Taps;

static inline int32_t weight_of(const Taps *taps, int tap)
{
    const WeightPair *pair = &taps->pairs[tap / 2];
    return pair->high[tap % 2] * (1 << WEIGHT_LOW_BITS) + pair->low[tap % 2];
}

/* Where the result goes. Every level of every channel is looked up in `table`. */
typedef struct {
    void *values;
    const void *table; /* [3][256] values */
    int value_bytes;   /* 1, 2, 4 or 8 */
    int channels;      /* 1 or 3; or 4, for pixels as Pillow holds them, without the table */
    bool channels_last;
    bool is_identity; /* the table holds each level as one byte, unchanged */
} Output;

/* One pass of Pillow's box blur, whose window has a fraction of a row at either end. */
typedef struct {
    int radius;
    uint32_t weight, end_weight; /* out of 1 << 24 */
} Box;

typedef struct {
    const char *name;
    /* Row y of `to` from the rows of `from` that taps[y] names. */
    void (*blend)(const Image *to, const Image *from, const Taps *taps);
    void (*transpose)(const Image *to, const Image *from);
    void (*mirror)(const Image *to, const Image *from);
    /* Spreads `count` pixels of three bytes each out to four. */
    void (*widen)(uint8_t *to, const uint8_t *from, int count);
    void (*store)(const Output *to, const Image *from);
    /* Any effect but a blur. */
    void (*apply)(const Image *to, const Image *from, const Op *op);
    /* Down the columns. `sums` has room for one number for each byte of a row. */
    void (*blur)(const Image *to, const Image *from, Box box, uint32_t *sums);
} Simd;

void blend_scalar(const Image *to, const Image *from, const Taps *taps);
void transpose_scalar(const Image *to, const Image *from);
void mirror_scalar(const Image *to, const Image *from);
void widen_scalar(uint8_t *to, const uint8_t *from, int count);
void store_scalar(const Output *to, const Image *from);
void apply_scalar(const Image *to, const Image *from, const Op *op);
void blur_scalar(const Image *to, const Image *from, Box box, uint32_t *sums);

/* Each is NULL where this processor cannot run it. */
const Simd *simd_scalar(void);
const Simd *simd_avx2(void);
const Simd *simd_neon(void);

/* Vector loops cover a remainder by stepping back over pixels that are already done. */
#define FOR_EACH_BLOCK(at, length, block)                                                          \
    for (int at##_next = 0, at; at = min_int(at##_next, (length) - (block)), at##_next < (length); \
         at##_next += (block))

#endif
