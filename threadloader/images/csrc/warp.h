/* Pillow's affine transform. `a` takes the centre of an output pixel to a point of the input, and
   a point outside the input gets the fill. Each filter sums and rounds as Pillow's does. */
#ifndef THREADLOADER_WARP_H
#define THREADLOADER_WARP_H

#include <math.h>

#include "simd.h"

#define WARP_BLOCK 32 /* pixels whose neighbours are gathered, and then interpolated side by side  \
                       */

/* Without a turn or a shear, Pillow adds up the steps in doubles. */
INLINE void scale_nearest(const Image to, const Image from, const double *a, Pixel fill)
{
    double v = a[5] + a[4] * 0.5;
    for (int y = 0; y < to.height; y++, v += a[4]) {
        const uint8_t *in = v >= 0 && v < from.height ? row_of(&from, (int)v) : NULL;
        double u = a[2] + a[0] * 0.5;
        for (int x = 0; x < to.width; x++, u += a[0])
            put_pixel(row_of(&to, y), x,
                      in && u >= 0 && u < from.width ? pixel_at(in, (int)u) : fill);
    }
}

/* With 16 fractional bits. Unsigned, so that a negative number is a very large one. */
INLINE uint64_t fixed_point(double value) { return (uint64_t)(int64_t)floor(value * 65536 + 0.5); }

INLINE void warp_nearest(const Image to, const Image from, const double *a, Pixel fill)
{
    const uint64_t u_per_x = fixed_point(a[0]), v_per_x = fixed_point(a[3]);
    uint64_t first_u = fixed_point(a[2] + a[0] * 0.5 + a[1] * 0.5);
    uint64_t first_v = fixed_point(a[5] + a[3] * 0.5 + a[4] * 0.5);
    for (int y = 0; y < to.height;
         y++, first_u += fixed_point(a[1]), first_v += fixed_point(a[4])) {
        uint64_t u = first_u, v = first_v;
        for (int x = 0; x < to.width; x++, u += u_per_x, v += v_per_x) {
            bool inside = u >> 16 < (uint64_t)from.width && v >> 16 < (uint64_t)from.height;
            put_pixel(row_of(&to, y), x,
                      inside ? pixel_at(row_of(&from, (int)(v >> 16)), (int)(u >> 16)) : fill);
        }
    }
}

/* Where the points of a block lie along one axis of the input. */
typedef struct {
    int pixel[WARP_BLOCK];       /* the last whose centre is not past the point */
    double fraction[WARP_BLOCK]; /* of the way from that centre to the next */
    int inside[WARP_BLOCK];
} Places;

/* Returns whether any point lies between two centres. If none does, one tap gives the result. */
INLINE bool locate(Places *places, const double *a, int left, int y, int length)
{
    const double per_x = a[0], from_y = a[1] * (y + 0.5), offset = a[2];
    int64_t between = 0;
    for (int i = 0; i < WARP_BLOCK; i++) {
        double point = per_x * (left + i + 0.5) + from_y + offset;
        bool inside = (point >= 0) & (point < length);
        double centred = inside ? point - 0.5 : 0;
        places->inside[i] = inside;
        places->pixel[i] = (int)centred - (centred < 0);
        places->fraction[i] = centred - places->pixel[i];
        between |= places->fraction[i] != 0;
    }
    return between;
}

#define CUBIC(a, b, c, d, t)                                                                       \
    ((b) +                                                                                         \
     (t) * (((c) - (a)) + (t) * ((2 * ((a) - (b)) + (c) - (d)) + (t) * ((b) - (a) - (c) + (d)))))

/* Each point's neighbours, row by row, with those past an edge taken from the edge. */
INLINE void gather(Pixel nearby[4][4 * WARP_BLOCK], const Image from, const Places *across,
                   const Places *down, const int taps_across, const int taps_down)
{
    for (ptrdiff_t i = 0; i < WARP_BLOCK; i++) {
        int left = across->pixel[i] - (taps_across == 4), top = down->pixel[i] - (taps_down == 4);
        if (left >= 0 && top >= 0 && left + taps_across <= from.width &&
            top + taps_down <= from.height) {
            const uint8_t *in = row_of(&from, top) + (ptrdiff_t)left * PIXEL_BYTES;
            for (int row = 0; row < taps_down; row++)
                memcpy(&nearby[row][taps_across * i], in + row * from.stride,
                       taps_across * PIXEL_BYTES);
        } else if (across->inside[i] & down->inside[i]) {
            for (int row = 0; row < taps_down; row++)
                for (int tap = 0; tap < taps_across; tap++)
                    nearby[row][taps_across * i + tap] =
                        pixel_at(row_of(&from, clamp_int(top + row, 0, from.height - 1)),
                                 clamp_int(left + tap, 0, from.width - 1));
        }
    }
}

/* The levels at each point's place along a row, from its 1, 2 or 4 neighbours there. */
INLINE void interpolate_row(double levels[3][WARP_BLOCK], const Pixel *nearby, const Places *across,
                            const int taps)
{
    for (ptrdiff_t i = 0; i < WARP_BLOCK; i++) {
        for (int channel = 0; channel < 3; channel++) {
#define TAP(number) level_of(nearby[taps * i + (number)], channel)
            double t = across->fraction[i];
            levels[channel][i] = taps == 1   ? TAP(0)
                                 : taps == 2 ? TAP(0) + (TAP(1) - TAP(0)) * t
                                             : CUBIC(TAP(0), TAP(1), TAP(2), TAP(3), t);
#undef TAP
        }
    }
}

INLINE int truncated(double level) { return clamp_int((int)level, 0, 255); }

INLINE void interpolate(Pixel *restrict pixels, Pixel nearby[4][4 * WARP_BLOCK], const Image from,
                        const Places *across, const Places *down, const int taps_across,
                        const int taps_down)
{
    double rows[4][3][WARP_BLOCK];
    gather(nearby, from, across, down, taps_across, taps_down);
    for (int row = 0; row < taps_down; row++)
        interpolate_row(rows[row], nearby[row], across, taps_across);
    for (ptrdiff_t i = 0; i < WARP_BLOCK; i++) {
        Pixel pixel = 0;
        for (int channel = 0; channel < 3; channel++) {
#define ROW(number) rows[number][channel][i]
            double t = down->fraction[i];
            double level = taps_down == 1   ? ROW(0)
                           : taps_down == 2 ? ROW(0) + (ROW(1) - ROW(0)) * t
                                            : CUBIC(ROW(0), ROW(1), ROW(2), ROW(3), t);
#undef ROW
            pixel |= (Pixel)truncated(level) << SHIFT_OF(channel);
        }
        pixels[i] = pixel;
    }
}

INLINE void warp_smoothly(const Image to, const Image from, const double *a, Pixel fill,
                          const int taps)
{
    Pixel nearby[4][4 * WARP_BLOCK] = {{0}}; /* a point outside keeps an earlier one's */
    for (int y = 0; y < to.height; y++) {
        for (int left = 0; left < to.width; left += WARP_BLOCK) {
            Places across, down;
            Pixel pixels[WARP_BLOCK];
            const bool mixes_columns = locate(&across, a, left, y, from.width);
            const bool mixes_rows = locate(&down, a + 3, left, y, from.height);
            if (mixes_columns && mixes_rows)
                interpolate(pixels, nearby, from, &across, &down, taps, taps);
            else if (mixes_rows)
                interpolate(pixels, nearby, from, &across, &down, 1, taps);
            else
                interpolate(pixels, nearby, from, &across, &down, taps, 1);
            for (int i = 0; i < WARP_BLOCK; i++) {
                Pixel is_inside = 0u - (Pixel)(across.inside[i] & down.inside[i]);
                pixels[i] = (pixels[i] & is_inside) | (fill & ~is_inside);
            }
            memcpy(row_of(&to, y) + left * PIXEL_BYTES, pixels,
                   (size_t)min_int(WARP_BLOCK, to.width - left) * PIXEL_BYTES);
        }
    }
}

INLINE void warp(const Image to, const Image from, const double *a, Filter filter, Pixel fill)
{
    if (filter == FILTER_NEAREST && a[1] == 0 && a[3] == 0)
        scale_nearest(to, from, a, fill);
    else if (filter == FILTER_NEAREST)
        warp_nearest(to, from, a, fill);
    else if (filter == FILTER_BILINEAR)
        warp_smoothly(to, from, a, fill, 2);
    else
        warp_smoothly(to, from, a, fill, 4);
}

#endif
