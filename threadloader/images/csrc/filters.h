/* The effects that mix a pixel with its neighbours: Pillow's sharpness and its box blur. */
#ifndef THREADLOADER_FILTERS_H
#define THREADLOADER_FILTERS_H

#include "colour.h"

/* Moves each level away from its value under ImageFilter.SMOOTH, which leaves the border alone. */
INLINE void sharpen(const Image to, const Image from, float factor)
{
    const ptrdiff_t step = PIXEL_BYTES, row_bytes = to.width * step;
    for (int y = 0; y < to.height; y++) {
        uint8_t *restrict out = row_of(&to, y);
        const uint8_t *in = row_of(&from, y);
        memcpy(out, in, (size_t)row_bytes);
        if (y == 0 || y == to.height - 1)
            continue;
        const uint8_t *above = in - from.stride, *below = in + from.stride;
        for (ptrdiff_t i = step; i < row_bytes - step; i++) {
            uint16_t sum = (uint16_t)(above[i - step] + above[i] + above[i + step] + in[i - step] +
                                      5 * in[i] + in[i + step] + below[i - step] + below[i] +
                                      below[i + step] + 6);
            out[i] = (uint8_t)away_from(sum / 13, in[i], factor);
        }
    }
}

/* Past the ends, the first and the last row repeat. */
INLINE void blur_columns(const Image to, const Image from, const Box box, uint32_t *restrict sums)
{
    const int row_bytes = to.width * PIXEL_BYTES, last = to.height - 1;
    memset(sums, 0, (size_t)row_bytes * sizeof *sums);
    for (int y = -box.radius - 1; y < box.radius; y++) {
        const uint8_t *in = row_of(&from, clamp_int(y, 0, last));
        for (int i = 0; i < row_bytes; i++)
            sums[i] += in[i];
    }
    for (int y = 0; y <= last; y++) {
        uint8_t *restrict out = row_of(&to, y);
        const uint8_t *before = row_of(&from, max_int(y - box.radius - 1, 0));
        const uint8_t *entering = row_of(&from, min_int(y + box.radius, last));
        const uint8_t *after = row_of(&from, min_int(y + box.radius + 1, last));
        for (int i = 0; i < row_bytes; i++) {
            sums[i] += (uint32_t)(entering[i] - before[i]);
            uint32_t ends = (uint32_t)(before[i] + after[i]);
            out[i] = (uint8_t)((sums[i] * box.weight + ends * box.end_weight + (1 << 23)) >> 24);
        }
    }
}

#endif
