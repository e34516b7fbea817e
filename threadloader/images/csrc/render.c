#include "render.h"

#include <math.h>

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

/* Whether each pixel of the result depends on that pixel of the input alone. */
static bool is_pointwise(const Op *op)
{
    Opcode code = (Opcode)op->code;
    return code == OP_TABLE || code == OP_BRIGHTNESS || code == OP_SATURATION || code == OP_HUE ||
           code == OP_SOLARIZE || code == OP_POSTERIZE || code == OP_GREY;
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
    case STEP_EFFECT:
        return is_pointwise(step->op) ? part : (Rect){0, 0, step->in_width, step->in_height};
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
    const Pixel fill = pixel_of_fill(step->fill);
    /* The columns from `start` to `end` lie within the input. */
    const int left = wanted.x - step->x, start = clamp_int(-left, 0, wanted.width);
    const int end = clamp_int(step->in_width - left, start, wanted.width);
    for (int y = 0; y < to->height; y++) {
        int source_y = wanted.y + y - step->y;
        int folded_y = fold(source_y, step->in_height, step->mode);
        const uint8_t *in = row_of(from, folded_y - held.y);
        uint8_t *out = row_of(to, y);
        bool copies = end > start && (folded_y == source_y || step->mode != BORDER_CONSTANT);
        for (int x = 0; x < wanted.width; x++) {
            if (copies && x == start) {
                memcpy(out + x * PIXEL_BYTES, in + (left + x - held.x) * PIXEL_BYTES,
                       (size_t)(end - start) * PIXEL_BYTES);
                x = end - 1;
            } else if (step->mode == BORDER_CONSTANT) {
                put_pixel(out, x, fill);
            } else {
                put_pixel(out, x,
                          pixel_at(in, fold(left + x, step->in_width, step->mode) - held.x));
            }
        }
    }
}

/* Each pass reads the image so far, and writes the next into the slot that it is not in. */
typedef struct {
    Image image, next;
    Slot spare;
    Scratch *scratch;
    const Simd *simd;
} Passes;

static bool begin_pass(Passes *passes, int width, int height)
{
    passes->next = scratch_image(passes->scratch, passes->spare, width, height);
    return passes->next.pixels;
}

static void end_pass(Passes *passes)
{
    passes->image = passes->next;
    passes->spare = passes->spare == SLOT_IMAGE_A ? SLOT_IMAGE_B : SLOT_IMAGE_A;
}

/* The radius of the box that, `count` times over, has the variance of this Gaussian (Gwosdek,
   Grewenig, Bruhn and Weickert, 2011). Pillow works it out in floats. */
static float box_radius(float sigma, int count)
{
    float variance = sigma * sigma / (float)count;
    float length = (float)sqrt(12.0 * variance + 1.0), whole = (float)floor((length - 1.0) / 2.0);
    float rest = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    return whole + rest / (6 * (variance - (whole + 1) * (whole + 1)));
}

/* The rows are blurred first, as the columns of the image turned on its side. */
static Status blur(Passes *passes, const Op *op)
{
    int count = op->argument[1] ? 3 : 1;
    float radius = count > 1 ? box_radius((float)op->argument[0], count) : (float)op->argument[0];
    Box box = {(int)radius, (uint32_t)((float)(1 << 24) / (radius * 2 + 1)), 0};
    box.end_weight = ((1u << 24) - (2 * (uint32_t)box.radius + 1) * box.weight) / 2;
    for (int axis = 0; axis < 2; axis++) {
        int width = passes->image.height, height = passes->image.width;
        size_t size = (size_t)width * PIXEL_BYTES * sizeof(uint32_t);
        uint32_t *sums = scratch_reserve(passes->scratch, SLOT_TABLE, size);
        for (int pass = 0; pass <= count; pass++) {
            if (!sums || !begin_pass(passes, width, height))
                return NO_MEMORY;
            if (pass == 0)
                passes->simd->transpose(&passes->next, &passes->image);
            else
                passes->simd->blur(&passes->next, &passes->image, box, sums);
            end_pass(passes);
        }
    }
    return DONE;
}

static Status apply(Passes *passes, const Step *step, Rect wanted)
{
    bool is_partial = is_pointwise(step->op);
    if (step->op->code == OP_BLUR) {
        if (blur(passes, step->op) != DONE)
            return NO_MEMORY;
    } else {
        if (!begin_pass(passes, is_partial ? wanted.width : step->width,
                        is_partial ? wanted.height : step->height))
            return NO_MEMORY;
        passes->simd->apply(&passes->next, &passes->image, step->op);
        end_pass(passes);
    }
    if (!is_partial)
        passes->image = part_of(&passes->image, wanted);
    return DONE;
}

static Status move(Passes *passes, const Step *step, Rect held, Rect wanted)
{
    Image *image = &passes->image, *next = &passes->next;
    if (step->kind == STEP_CROP) /* the image holds nothing but the crop already */
        return DONE;
    if (step->kind == STEP_FLIP_Y) {
        image->pixels = row_of(image, image->height - 1);
        image->stride = -image->stride;
        return DONE;
    }
    if (!begin_pass(passes, wanted.width, wanted.height))
        return NO_MEMORY;
    if (step->kind == STEP_PAD)
        pad(next, image, step, held, wanted);
    else if (step->kind == STEP_FLIP_X)
        passes->simd->mirror(next, image);
    else if (step->kind == STEP_TRANSPOSE)
        passes->simd->transpose(next, image);
    else if (resample(next, image, step, wanted, passes->scratch, passes->simd) != DONE)
        return NO_MEMORY;
    end_pass(passes);
    return DONE;
}

Status render(Image *image, const Steps *steps, const Regions *regions, Scratch *scratch,
              const Simd *simd)
{
    Passes passes = {.image = *image, .spare = SLOT_IMAGE_B, .scratch = scratch, .simd = simd};
    Status status = DONE;
    for (int i = 0; i < steps->count && status == DONE; i++) {
        const Step *step = &steps->step[i];
        const Rect *needed = &regions->needed[i];
        status = step->kind == STEP_EFFECT ? apply(&passes, step, needed[1])
                                           : move(&passes, step, needed[0], needed[1]);
    }
    *image = passes.image;
    return status;
}
