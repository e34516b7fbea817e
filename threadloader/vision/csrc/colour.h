/* Contrast, saturation and hue as torchvision has them on Pillow. OpenCV would need many passes,
   and the GIL between them. The loops are plain, for the compiler to vectorise once for each
   instruction set that includes this file. */
#ifndef THREADLOADER_COLOUR_H
#define THREADLOADER_COLOUR_H

#include "simd.h"

#define BLOCK_PIXELS 256

typedef struct {
    uint8_t red[BLOCK_PIXELS], green[BLOCK_PIXELS], blue[BLOCK_PIXELS];
} Block;

INLINE void split_block(Block *restrict block, const uint8_t *restrict from, int count)
{
    for (int i = 0; i < count; i++, from += 3)
        block->red[i] = from[0], block->green[i] = from[1], block->blue[i] = from[2];
}

INLINE void merge_block(uint8_t *restrict to, const Block *restrict block, int count)
{
    for (int i = 0; i < count; i++, to += 3)
        to[0] = block->red[i], to[1] = block->green[i], to[2] = block->blue[i];
}

INLINE int luma_at(const Block *block, int i, const Recolouring *how)
{
    return (block->red[i] * how->luma[0] + block->green[i] * how->luma[1] +
            block->blue[i] * how->luma[2] + 0x8000) >> 16;
}

INLINE uint8_t away_from(int base, int level, float factor)
{
    return (uint8_t)clamp_int((int)((float)base + factor * (float)(level - base)), 0, 255);
}

INLINE void saturate_block(Block *block, int count, const Recolouring how)
{
    for (int i = 0; i < count; i++) {
        int grey = luma_at(block, i, &how);
        block->red[i] = away_from(grey, block->red[i], how.amount);
        block->green[i] = away_from(grey, block->green[i], how.amount);
        block->blue[i] = away_from(grey, block->blue[i], how.amount);
    }
}

/* A mask in place of a branch, which would keep the compiler from vectorising. */
INLINE int either(bool condition, int yes, int no) { return no ^ ((yes ^ no) & -(int)condition); }

/* To 8-bit HSV and back. One step of hue is up to 6 levels, so each rounding matters: this mix of
   float and double gives Pillow's result for all 16 million colours. */
INLINE void turn_hue_of_block(Block *block, int count, int steps)
{
    int hues[BLOCK_PIXELS], saturations[BLOCK_PIXELS], tops[BLOCK_PIXELS];
    for (int i = 0; i < count; i++) {
        int red = block->red[i], green = block->green[i], blue = block->blue[i];
        int top = max_int(max_int(red, green), blue);
        int chroma = top - min_int(min_int(red, green), blue);
        int sector = either(red == top, 0, either(green == top, 2, 4));
        int behind = either(red == top, blue, either(green == top, red, green));
        int ahead = either(red == top, green, either(green == top, blue, red));
        float range = (float)(chroma + (chroma == 0));
        float sixths = (float)((double)sector + (float)(top - behind) / range -
                               (float)(top - ahead) / range);
        double turns = sixths / 6.0 + 1;
        hues[i] = ((int)((float)(turns - (int)turns) * 255.0) + steps) & 255;
        saturations[i] = (int)((float)chroma / (float)(top + (top == 0)) * 255.0);
        tops[i] = top;
    }
    for (int i = 0; i < count; i++) {
        int top = tops[i], sixth = hues[i] * 6 / 255, into = hues[i] * 6 - sixth * 255;
        float purity = (float)saturations[i] / 255;
        float fade = purity * ((float)either(sixth & 1, into, 255 - into) / 255);
        int low = (int)(top * (1.0 - purity) + 0.5), middle = (int)(top * (1.0 - fade) + 0.5);
        /* At the last hue, which is the first again, `middle` is `low`. */
        int red = either((sixth == 1) | (sixth == 4), middle, either(sixth >> 1 == 1, low, top));
        int green = either(sixth >= 4, low, either((sixth == 0) | (sixth == 3), middle, top));
        int blue = either(sixth <= 1, low, either((sixth == 3) | (sixth == 4), top, middle));
        block->red[i] = (uint8_t)red, block->green[i] = (uint8_t)green;
        block->blue[i] = (uint8_t)blue;
    }
}

INLINE void recolour_pixels(uint8_t *to, const uint8_t *from, size_t count, const Recolouring how)
{
    uint64_t total_luma = 0;
    for (size_t start = 0; start < count; start += BLOCK_PIXELS) {
        int length = count - start < BLOCK_PIXELS ? (int)(count - start) : BLOCK_PIXELS;
        Block block;
        split_block(&block, from + 3 * start, length);
        if (how.kind == RECOLOUR_CONTRAST) {
            int sum = 0;
            for (int i = 0; i < length; i++)
                sum += luma_at(&block, i, &how);
            total_luma += (uint64_t)sum;
            continue;
        }
        if (how.kind == RECOLOUR_SATURATION)
            saturate_block(&block, length, how);
        else
            turn_hue_of_block(&block, length, (int)how.amount);
        merge_block(to + 3 * start, &block, length);
    }
    if (how.kind == RECOLOUR_CONTRAST && count) {
        int mean = (int)((double)total_luma / (double)count + 0.5);
        for (size_t i = 0; i < 3 * count; i++)
            to[i] = away_from(mean, from[i], how.amount);
    }
}

#endif
