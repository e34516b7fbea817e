/* The inner loops, once per instruction set. All versions give the same bytes. */
#ifndef THREADLOADER_SIMD_H
#define THREADLOADER_SIMD_H

#include "geometry.h"
#include "scratch.h"

/* Pillow's weights have 22 fractional bits. Keeping all of them keeps its exact pixels. */
#define WEIGHT_BITS 22
#define WEIGHT_LOW_BITS 8

/* The weights of four neighbouring rows, cut up to fit a 16-bit and an 8-bit multiplier. */
typedef struct {
    int16_t high[4], low[4];
    int8_t digits[3][4]; /* to base 256, from the highest */
} WeightQuad;

/* One output row is the weighted sum of `count` input rows from `first` on. */
typedef struct {
    int first, count;
    const WeightQuad *quads; /* the last is filled up with zeros */
} Taps;

static inline int32_t weight_of(const Taps *taps, int tap)
{
    const WeightQuad *quad = &taps->quads[tap / 4];
    return quad->high[tap % 4] * (1 << WEIGHT_LOW_BITS) + quad->low[tap % 4];
}

/* Where the result goes. Every level of every channel is looked up in `table`. */
typedef struct {
    void *values;
    const void *table; /* [3][256] values */
    int value_bytes;   /* 1, 2, 4 or 8 */
    int channels;      /* 1 or 3; or 4, for pixels as Pillow holds them, without the table */
    bool channels_last;
    bool is_identity; /* the table holds each level as one byte, unchanged */
    bool is_large;    /* the batch is too large for the cache, so writes may go past it */
} Output;

/* One pass of Pillow's box blur, whose window has a fraction of a row at either end. */
typedef struct {
    int radius;
    uint32_t weight, end_weight; /* out of 1 << 24 */
} Box;

/* One row of a JPEG file's components. */
typedef struct {
    const uint8_t *luma, *chroma[2]; /* Cb and Cr are NULL in a grey file */
    const uint8_t *next_chroma[2];   /* the second nearest row, or the same if `down` is 1 */
    int across, down;                /* pixels for each level of chroma: 1 or 2 */
} Components;

#define JPEG_RUN 32 /* pixels that are converted at once */

typedef struct {
    /* Of an even `count` of blocks side by side, which it zeroes. `steps` is their quantisation
       table. Returns false if they are beyond what any picture gives. */
    bool (*inverse_dct)(uint8_t *to, ptrdiff_t stride, int16_t *blocks, int count,
                        const uint16_t *steps);
    /* `count` is a multiple of JPEG_RUN. Halved chroma is read from one level before its start. */
    void (*to_pixels)(uint8_t *to, const Components *from, int count);
} JpegLoops;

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
    const JpegLoops *jpeg; /* NULL leaves that work to libjpeg */
    /* Column x of `to` from the columns that taps[x] names, or else false. May be NULL. */
    bool (*blend_across)(const Image *to, const Image *from, const Taps *taps, Scratch *scratch);
} Simd;

extern const JpegLoops JPEG_AVX2;
void transpose_avx2(const Image *to, const Image *from);
void mirror_avx2(const Image *to, const Image *from);
void widen_avx2(uint8_t *to, const uint8_t *from, int count);
void store_avx2(const Output *to, const Image *from);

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
const Simd *simd_avx512(void);
const Simd *simd_neon(void);

/* Vector loops cover a remainder by stepping back over pixels that are already done. */
#define FOR_EACH_BLOCK(at, length, block)                                                          \
    for (int at##_next = 0, at; at = min_int(at##_next, (length) - (block)), at##_next < (length); \
         at##_next += (block))

#endif
