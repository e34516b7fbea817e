/* Types that every part of the kernel shares. */
#ifndef THREADLOADER_IMAGE_H
#define THREADLOADER_IMAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "platform.h"

/* Pixels are R, G, B and a spare byte, so that one pixel is one 32-bit lane. */
#define PIXEL_BYTES 4
/* Keeps every sum of two coordinates within an int. */
#define MAX_SIDE (1 << 28)

typedef struct {
    int x, y, width, height;
} Rect;

typedef struct {
    uint8_t *pixels;
    ptrdiff_t stride; /* bytes from one row to the next; negative when upside down */
    int width, height;
} Image;

/* Mirrored by Status in kernel.py. */
typedef enum {
    DONE,
    DECLINED, /* not a readable, whole, ordinary JPEG: Pillow gives the verdict */
    CROP_TOO_LARGE,
    BAD_SIZE,
    WRONG_OUTPUT_SIZE,
    NO_MEMORY,
} Status;

static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int clamp_int(int value, int low, int high)
{
    return min_int(max_int(value, low), high);
}

static inline uint8_t *row_of(const Image *image, int y) { return image->pixels + y * image->stride; }

/* A pixel as one word, in which a vector unit finds each channel with a shift. */
typedef uint32_t Pixel;

#if IS_LITTLE_ENDIAN
#define SHIFT_OF(channel) (8 * (channel))
#else
#define SHIFT_OF(channel) (24 - 8 * (channel))
#endif

INLINE Pixel pixel_at(const uint8_t *row, int x)
{
    Pixel pixel;
    memcpy(&pixel, row + (ptrdiff_t)x * PIXEL_BYTES, sizeof pixel);
    return pixel;
}

INLINE void put_pixel(uint8_t *row, int x, Pixel pixel)
{
    memcpy(row + (ptrdiff_t)x * PIXEL_BYTES, &pixel, sizeof pixel);
}

INLINE int level_of(Pixel pixel, int channel) { return pixel >> SHIFT_OF(channel) & 255; }

INLINE Pixel pixel_of(int red, int green, int blue)
{
    return (Pixel)red << SHIFT_OF(0) | (Pixel)green << SHIFT_OF(1) | (Pixel)blue << SHIFT_OF(2);
}

/* From 0xBBGGRR. */
INLINE Pixel pixel_of_fill(uint32_t fill)
{
    return pixel_of(fill & 255, fill >> 8 & 255, fill >> 16 & 255);
}

static inline Image part_of(const Image *image, Rect part)
{
    uint8_t *corner = row_of(image, part.y) + (ptrdiff_t)part.x * PIXEL_BYTES;
    return (Image){corner, image->stride, part.width, part.height};
}

#endif
