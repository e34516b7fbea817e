#include "render.h"

#include <string.h>

#include "resample.h"

/* The position in 0..length-1 that padding repeats at `position`. */
static int fold(int position, int length, Border border)
{
    if (position >= 0 && position < length)
        return position;
    if (border < BORDER_REFLECT || length == 1)
        return clamp_int(position, 0, length - 1);
    int repeats_edge = border == BORDER_SYMMETRIC, period = 2 * (length - 1 + repeats_edge);
    int phase = (position % period + period) % period;
    return phase < length ? phase : period - repeats_edge - phase;
}

static void fold_span(int *start, int *count, int length, Border border)
{
    int low = length, high = 0;
    for (int position = *start; position < *start + *count; position++) {
        int folded = fold(position, length, border);
        low = min_int(low, folded);
        high = max_int(high, folded);
    }
    *start = low;
    *count = high - low + 1;
}

static Rect source_of(const Step *step, Rect part)
{
    switch (step->kind) {
    case STEP_CROP:
        return (Rect){part.x + step->x, part.y + step->y, part.width, part.height};
    case STEP_PAD:
        part.x -= step->x;
        part.y -= step->y;
        fold_span(&part.x, &part.width, step->in_width, step->mode);
        fold_span(&part.y, &part.height, step->in_height, step->mode);
        return part;
    case STEP_FLIP_X:
        return (Rect){step->width - part.x - part.width, part.y, part.width, part.height};
    case STEP_FLIP_Y:
        return (Rect){part.x, step->height - part.y - part.height, part.width, part.height};
    case STEP_TRANSPOSE:
        return (Rect){part.y, part.x, part.height, part.width};
    default:
        return resample_source(step, part);
    }
}

void find_regions(Regions *regions, const Steps *steps)
{
    regions->needed[steps->count] = (Rect){0, 0, steps->width, steps->height};
    for (int i = steps->count - 1; i >= 0; i--)
        regions->needed[i] = source_of(&steps->step[i], regions->needed[i + 1]);
}

static void pad(const Image *to, const Image *from, const Step *step, Rect held, Rect wanted)
{
    const uint8_t fill[PIXEL_BYTES] = {step->fill & 255, step->fill >> 8 & 255,
                                       step->fill >> 16 & 255, 0};
    for (int y = 0; y < to->height; y++) {
        int source_y = wanted.y + y - step->y;
        int folded_y = fold(source_y, step->in_height, step->mode);
        const uint8_t *in = row_of(from, folded_y - held.y);
        uint8_t *out = row_of(to, y);
        for (int x = 0; x < wanted.width; x++, out += PIXEL_BYTES) {
            int source_x = wanted.x + x - step->x;
            int folded_x = fold(source_x, step->in_width, step->mode);
            bool outside = folded_x != source_x || folded_y != source_y;
            bool filled = outside && step->mode == BORDER_CONSTANT;
            memcpy(out, filled ? fill : in + (folded_x - held.x) * PIXEL_BYTES, PIXEL_BYTES);
        }
    }
}

Status render(Image *image, const Steps *steps, const Regions *regions, Scratch *scratch,
              const Simd *simd)
{
    Slot spare = SLOT_IMAGE_B;
    for (int i = 0; i < steps->count; i++) {
        const Step *step = &steps->step[i];
        Rect wanted = regions->needed[i + 1];
        if (step->kind == STEP_CROP) /* the image holds nothing but the crop already */
            continue;
        if (step->kind == STEP_FLIP_Y) {
            image->pixels = row_of(image, image->height - 1);
            image->stride = -image->stride;
            continue;
        }
        Image next = scratch_image(scratch, spare, wanted.width, wanted.height);
        if (!next.pixels)
            return NO_MEMORY;
        if (step->kind == STEP_PAD)
            pad(&next, image, step, regions->needed[i], wanted);
        else if (step->kind == STEP_FLIP_X)
            simd->mirror(&next, image);
        else if (step->kind == STEP_TRANSPOSE)
            simd->transpose(&next, image);
        else if (resample(&next, image, step, wanted, scratch, simd) != DONE)
            return NO_MEMORY;
        *image = next;
        spare = spare == SLOT_IMAGE_A ? SLOT_IMAGE_B : SLOT_IMAGE_A;
    }
    return DONE;
}
