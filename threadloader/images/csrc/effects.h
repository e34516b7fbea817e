/* The effects, with Pillow's very pixels. Their loops are plain, for the compiler to vectorise once
   for each instruction set that includes this file. They take images by value, so that it can
   tell that a write to a pixel leaves the sizes as they are. */
#ifndef THREADLOADER_EFFECTS_H
#define THREADLOADER_EFFECTS_H

#include "colour.h"
#include "filters.h"
#include "warp.h"

INLINE void apply_effect(const Image to, const Image from, const Op *op)
{
    const double *a = op->argument;
    const Luma luma = {(int)a[1], (int)a[2], (int)a[3]};
    const Opcode code = (Opcode)op->code;
    uint8_t table[3][256];
    switch (code) {
    case OP_TABLE:
        look_up_levels(to, from, (const uint8_t *)(op + 1));
        break;
    case OP_BRIGHTNESS:
    case OP_CONTRAST:
        blend_with_level(to, from, code == OP_CONTRAST ? mean_grey(from, luma) : 0, (float)a[0]);
        break;
    case OP_SATURATION:
    case OP_GREY:
        saturate(to, from, luma, (float)a[0]);
        break;
    case OP_SHARPNESS:
        sharpen(to, from, (float)a[0]);
        break;
    case OP_HUE:
        turn_hue(to, from, (int)a[0]);
        break;
    case OP_SOLARIZE:
    case OP_POSTERIZE:
        invert_and_mask(to, from, code == OP_SOLARIZE ? (int)a[0] : 256,
                        code == OP_POSTERIZE ? (int)a[0] : 255);
        break;
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE:
        tabulate_histogram(table, from, code == OP_EQUALIZE);
        look_up_levels(to, from, table[0]);
        break;
    default:
        warp(to, from, a, (Filter)a[8], pixel_of_fill((uint32_t)a[9]));
    }
}

#endif
