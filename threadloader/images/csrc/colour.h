/* Changes of colour, as Pillow's ImageEnhance and ImageOps and torchvision's hue make them. */
#ifndef THREADLOADER_COLOUR_H
#define THREADLOADER_COLOUR_H

#include "simd.h"

/* Runs the statement after it with `in` and `out` at each row, and `x` at each pixel. */
#define FOR_EACH_PIXEL(to, from)                                                                   \
    for (int y = 0; y < (to).height; y++)                                                          \
        for (uint8_t *restrict out = row_of(&(to), y), *restrict in = row_of(&(from), y), once = 1; \
             once; once = 0)                                                                       \
            for (int x = 0; x < (to).width; x++)

/* The weights in grey, out of 65536. */
typedef struct {
    int red, green, blue;
} Luma;

INLINE int grey_of(Pixel pixel, Luma luma)
{
    return (level_of(pixel, 0) * luma.red + level_of(pixel, 1) * luma.green +
            level_of(pixel, 2) * luma.blue + 0x8000) >> 16;
}

/* Image.blend, which works in floats and truncates. */
INLINE int away_from(int base, int level, float factor)
{
    float exact = (float)base + factor * (float)(level - base);
    exact = exact > 0 ? exact : 0;
    return (int)(exact < 255 ? exact : 255);
}

INLINE Pixel pixel_away_from(int base, Pixel pixel, float factor)
{
    return pixel_of(away_from(base, level_of(pixel, 0), factor),
                    away_from(base, level_of(pixel, 1), factor),
                    away_from(base, level_of(pixel, 2), factor));
}

INLINE void blend_with_level(const Image to, const Image from, int base, float factor)
{
    FOR_EACH_PIXEL(to, from)
        put_pixel(out, x, pixel_away_from(base, pixel_at(in, x), factor));
}

INLINE void saturate(const Image to, const Image from, Luma luma, float factor)
{
    FOR_EACH_PIXEL(to, from) {
        Pixel pixel = pixel_at(in, x);
        put_pixel(out, x, pixel_away_from(grey_of(pixel, luma), pixel, factor));
    }
}

INLINE int mean_grey(const Image from, Luma luma)
{
    uint64_t total = 0;
    for (int y = 0; y < from.height; y++)
        for (int x = 0; x < from.width; x++)
            total += (unsigned)grey_of(pixel_at(row_of(&from, y), x), luma);
    return (int)((double)total / ((double)from.width * from.height) + 0.5);
}

INLINE void invert_and_mask(const Image to, const Image from, int least_inverted, int mask)
{
    const uint8_t least = (uint8_t)least_inverted, flip = least_inverted < 256 ? 255 : 0;
    for (int y = 0; y < to.height; y++) {
        uint8_t *restrict out = row_of(&to, y), *restrict in = row_of(&from, y);
        for (int i = 0; i < to.width * PIXEL_BYTES; i++)
            out[i] = (uint8_t)((in[i] >= least ? in[i] ^ flip : in[i]) & mask);
    }
}

INLINE void look_up_levels(const Image to, const Image from, const uint8_t *table)
{
    /* Ready shifted, so that a pixel is three loads and one store. */
    Pixel shifted[3][256];
    for (int channel = 0; channel < 3; channel++)
        for (int level = 0; level < 256; level++)
            shifted[channel][level] = (Pixel)table[256 * channel + level] << SHIFT_OF(channel);
    FOR_EACH_PIXEL(to, from) {
        const uint8_t *levels = in + x * PIXEL_BYTES;
        put_pixel(out, x, shifted[0][levels[0]] | shifted[1][levels[1]] | shifted[2][levels[2]]);
    }
}

/* The table that equalises each channel, or else that stretches it to the whole range. */
INLINE void tabulate_histogram(uint8_t table[3][256], const Image from, bool equalizes)
{
    uint64_t counts[3][256] = {{0}};
    for (int y = 0; y < from.height; y++) {
        const uint8_t *levels = row_of(&from, y);
        for (int x = 0; x < from.width; x++, levels += PIXEL_BYTES)
            counts[0][levels[0]]++, counts[1][levels[1]]++, counts[2][levels[2]]++;
    }
    for (int channel = 0; channel < 3; channel++) {
        const uint64_t *count = counts[channel];
        int low = 0, high = 255;
        while (!count[low])
            low++;
        while (!count[high])
            high--;
        uint64_t step = ((uint64_t)from.width * from.height - count[high]) / 255, darker = step / 2;
        double gain = 255.0 / max_int(high - low, 1), offset = -low * gain;
        for (int level = 0; level < 256; darker += count[level++]) {
            int mapped = level;
            if (equalizes && step)
                mapped = darker / step < 255 ? (int)(darker / step) : 255;
            else if (!equalizes && high > low)
                mapped = clamp_int((int)(level * gain + offset), 0, 255);
            table[channel][level] = (uint8_t)mapped;
        }
    }
}

/* A mask in place of a branch, which would keep the compiler from vectorising. */
INLINE int either(bool condition, int yes, int no) { return no ^ ((yes ^ no) & -(int)condition); }

/* Pillow multiplies in doubles and truncates. The float product may have rounded up to a whole. */
INLINE int times_255(float share)
{
    int whole = (int)(share * 255);
    return whole - (share * 256 - (float)whole < share);
}

/* One step of hue is up to 6 levels, so each rounding matters. This mix of float and double gives
   Pillow's result for every colour. */
INLINE Pixel to_hsv(Pixel pixel, int steps)
{
    int red = level_of(pixel, 0), green = level_of(pixel, 1), blue = level_of(pixel, 2);
    int top = max_int(max_int(red, green), blue);
    int chroma = top - min_int(min_int(red, green), blue);
    int sector = either(red == top, 0, either(green == top, 2, 4));
    int behind = either(red == top, blue, either(green == top, red, green));
    int ahead = either(red == top, green, either(green == top, blue, red));
    /* Of the two others, one is the lowest, and so a whole sixth away. */
    int is_ahead = ahead >= behind, middle = max_int(ahead, behind);
    float part = (float)(top - middle) / (float)max_int(chroma, 1);
    int sign = either(is_ahead, 1, -1);
    float sixths = (float)(sector + sign) - (float)sign * part;
    float turns = (float)(sixths * (1.0 / 6) + either(sixths < 0, 1, 0));
    int hue = either(chroma, times_255(turns), 0);
    return pixel_of((hue + steps) & 255, times_255((float)chroma / (float)max_int(top, 1)), top);
}

/* `top`, less `saturation` 255ths of `depth` 255ths of it, rounded. A float holds each product. */
INLINE int dimmed(int top, int saturation, int depth)
{
    return (int)(((float)top * (65025 - (float)saturation * (float)depth) + 32512) / 65025);
}

INLINE Pixel to_rgb(Pixel pixel)
{
    int hue = level_of(pixel, 0), saturation = level_of(pixel, 1), top = level_of(pixel, 2);
    int sixth = (hue * 6 * 0x8081) >> 23; /* that is, divided by 255 */
    int into = hue * 6 - sixth * 255;
    int low = dimmed(top, saturation, 255);
    int middle = dimmed(top, saturation, either(sixth & 1, into, 255 - into));
    /* At the last hue, which is the first again, `middle` is `low`. */
    int red = either(sixth < 3, either(sixth < 1, top, either(sixth < 2, middle, low)),
                     either(sixth < 4, low, either(sixth < 5, middle, top)));
    int green = either(sixth < 3, either(sixth < 1, middle, top), either(sixth < 4, middle, low));
    return pixel_of(red, green, top + middle + low - red - green);
}

INLINE void turn_hue(const Image to, const Image from, int steps)
{
    for (int y = 0; y < to.height; y++) {
        uint8_t *restrict out = row_of(&to, y), *restrict in = row_of(&from, y);
        for (int x = 0; x < to.width; x++)
            put_pixel(out, x, to_hsv(pixel_at(in, x), steps));
        for (int x = 0; x < to.width; x++)
            put_pixel(out, x, to_rgb(pixel_at(out, x)));
    }
}

#endif
