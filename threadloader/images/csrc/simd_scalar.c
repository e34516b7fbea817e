#include "simd.h"

#include <string.h>

#include "effects.h"

#define BLOCK_BYTES 64

void blend_scalar(const Image *to, const Image *from, const Taps *taps)
{
    int row_bytes = to->width * PIXEL_BYTES;
    for (int y = 0; y < to->height; y++, taps++) {
        for (int start = 0; start < row_bytes; start += BLOCK_BYTES) {
            int length = min_int(BLOCK_BYTES, row_bytes - start);
            int32_t sum[BLOCK_BYTES];
            for (int i = 0; i < length; i++)
                sum[i] = 1 << (WEIGHT_BITS - 1);
            for (int tap = 0; tap < taps->count; tap++) {
                const uint8_t *levels = row_of(from, taps->first + tap) + start;
                int32_t weight = weight_of(taps, tap);
                for (int i = 0; i < length; i++)
                    sum[i] += levels[i] * weight;
            }
            uint8_t *out = row_of(to, y) + start;
            for (int i = 0; i < length; i++)
                out[i] = (uint8_t)clamp_int(sum[i] >> WEIGHT_BITS, 0, 255);
        }
    }
}

void transpose_scalar(const Image *to, const Image *from)
{
    for (int y = 0; y < to->height; y++)
        for (int x = 0; x < to->width; x++)
            memcpy(row_of(to, y) + x * PIXEL_BYTES, row_of(from, x) + y * PIXEL_BYTES, PIXEL_BYTES);
}

void mirror_scalar(const Image *to, const Image *from)
{
    for (int y = 0; y < to->height; y++)
        for (int x = 0, other = to->width - 1; other >= 0; x++, other--)
            memcpy(row_of(to, y) + x * PIXEL_BYTES, row_of(from, y) + other * PIXEL_BYTES,
                   PIXEL_BYTES);
}

void widen_scalar(uint8_t *restrict to, const uint8_t *restrict from, int count)
{
    for (int x = 0; x < count; x++, to += PIXEL_BYTES, from += 3)
        to[0] = from[0], to[1] = from[1], to[2] = from[2], to[3] = 0;
}

#define STORE(Value, channels, pixel_step, channel_step)                                           \
    for (int y = 0; y < height; y++) {                                                             \
        const Value *restrict table = to->table;                                                   \
        const uint8_t *restrict pixel = row_of(from, y);                                           \
        Value *restrict out = (Value *)to->values + (size_t)y * width * (pixel_step);              \
        for (int x = 0; x < width; x++, pixel += PIXEL_BYTES, out += (pixel_step))                 \
            for (int channel = 0; channel < (channels); channel++)                                 \
                out[channel * (channel_step)] = table[256 * channel + pixel[channel]];             \
    }

#define STORE_IN_ANY_LAYOUT(Value)                                                                 \
    if (to->channels == 1)                                                                         \
        STORE(Value, 1, 1, 0)                                                                      \
    else if (to->channels_last)                                                                    \
        STORE(Value, 3, 3, 1)                                                                      \
    else                                                                                           \
        STORE(Value, 3, 1, plane)

static void store_pixels(uint8_t *to, const Image from)
{
    for (int y = 0; y < from.height; y++, to += (ptrdiff_t)from.width * PIXEL_BYTES)
        for (int x = 0; x < from.width; x++)
            put_pixel(to, x, pixel_at(row_of(&from, y), x) | 255u << SHIFT_OF(3));
}

void store_scalar(const Output *to, const Image *from)
{
    int width = from->width, height = from->height;
    size_t plane = (size_t)width * height;
    if (to->channels == PIXEL_BYTES) {
        store_pixels(to->values, *from);
    } else if (to->value_bytes == 1) {
        STORE_IN_ANY_LAYOUT(uint8_t)
    } else if (to->value_bytes == 2) {
        STORE_IN_ANY_LAYOUT(uint16_t)
    } else if (to->value_bytes == 4) {
        STORE_IN_ANY_LAYOUT(uint32_t)
    } else {
        STORE_IN_ANY_LAYOUT(uint64_t)
    }
}

void apply_scalar(const Image *to, const Image *from, const Op *op) { apply_effect(*to, *from, op); }

void blur_scalar(const Image *to, const Image *from, Box box, uint32_t *sums)
{
    blur_columns(*to, *from, box, sums);
}

const Simd *simd_scalar(void)
{
    static const Simd simd = {
        "scalar",     blend_scalar, transpose_scalar, mirror_scalar,
        widen_scalar, store_scalar, apply_scalar,     blur_scalar,
        NULL,         NULL,
    };
    return &simd;
}
