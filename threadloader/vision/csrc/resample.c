#include "resample.h"

#include <math.h>

/* Rows that the horizontal pass turns on their side at once: they stay in the first cache. */
#define STRIP_ROWS 16

/* A resize along one axis, of which only `count` outputs from `start` on are wanted. */
typedef struct {
    Filter filter;
    int in_length, out_length, start, count;
    double offset;  /* where in the input the first output pixel begins */
    double scale;   /* input pixels per output pixel */
    double stretch; /* antialiasing widens the filter by this factor */
    double radius;  /* of the widened filter, in input pixels */
} Axis;

static Axis axis_of(const Step *step, Rect wanted)
{
    bool along_x = step->kind == STEP_RESIZE_X;
    Axis axis = {
        .filter = step->mode,
        .in_length = along_x ? step->in_width : step->in_height,
        .out_length = along_x ? step->width : step->height,
        .start = along_x ? wanted.x : wanted.y,
        .count = along_x ? wanted.width : wanted.height,
    };
    axis.offset = step->overhang.before;
    axis.scale = (axis.in_length - axis.offset - step->overhang.after) / axis.out_length;
    axis.stretch = fmax(axis.scale, 1);
    axis.radius = axis.stretch * (axis.filter == FILTER_BICUBIC ? 2 : 1);
    return axis;
}

static double response(Filter filter, double distance)
{
    const double a = -0.5; /* Keys' cubic */
    double x = fabs(distance);
    if (filter == FILTER_BILINEAR)
        return x < 1 ? 1 - x : 0;
    if (x < 1)
        return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

static double center_of(const Axis *axis, int output)
{
    return axis->offset + (output + 0.5) * axis->scale;
}

static int first_input(const Axis *axis, int output)
{
    return max_int((int)(center_of(axis, output) - axis->radius + 0.5), 0);
}

static int end_input(const Axis *axis, int output)
{
    return min_int((int)(center_of(axis, output) + axis->radius + 0.5), axis->in_length);
}

/* The nearest filters read within the span of the bilinear one. */
Rect resample_source(const Step *step, Rect wanted)
{
    Axis axis = axis_of(step, wanted);
    int first = first_input(&axis, axis.start);
    int length = end_input(&axis, axis.start + axis.count - 1) - first;
    if (step->kind == STEP_RESIZE_X)
        return (Rect){first, wanted.y, length, wanted.height};
    return (Rect){wanted.x, first, wanted.width, length};
}

static void fill_nearest_taps(Taps *taps, const Axis *axis)
{
    static const WeightPair whole = {{1 << (WEIGHT_BITS - WEIGHT_LOW_BITS), 0}, {0, 0}};
    int origin = first_input(axis, axis->start), end = axis->start + axis->count;
    int last = end_input(axis, end - 1) - 1;
    float float_scale = (float)axis->in_length / (float)axis->out_length; /* as torch has it */
    /* Pillow adds up the steps, and the rounding of that sum decides the ties. */
    double position = axis->scale * 0.5;
    for (int output = 0; output < end; output++, position += axis->scale) {
        if (output < axis->start)
            continue;
        int input = axis->filter == FILTER_NEAREST ? (int)position : (int)(output * float_scale);
        *taps++ = (Taps){clamp_int(input, origin, last) - origin, 1, &whole};
    }
}

static void fill_filter_taps(Taps *taps, WeightPair *pairs, double *responses, const Axis *axis)
{
    int origin = first_input(axis, axis->start);
    double shrink = 1 / axis->stretch;
    for (int output = axis->start; output < axis->start + axis->count; output++) {
        int first = first_input(axis, output), count = end_input(axis, output) - first;
        double center = center_of(axis, output), total = 0;
        for (int tap = 0; tap < count; tap++)
            total += responses[tap] = response(axis->filter, (tap + first - center + 0.5) * shrink);
        pairs[(count - 1) / 2] = (WeightPair){{0, 0}, {0, 0}};
        for (int tap = 0; tap < count; tap++) {
            double exact = responses[tap] / total * (1 << WEIGHT_BITS);
            int32_t weight = (int32_t)(exact + copysign(0.5, exact));
            pairs[tap / 2].high[tap % 2] = (int16_t)(weight >> WEIGHT_LOW_BITS);
            pairs[tap / 2].low[tap % 2] = (int16_t)(weight & ((1 << WEIGHT_LOW_BITS) - 1));
        }
        *taps++ = (Taps){first - origin, count, pairs};
        pairs += (count + 1) / 2;
    }
}

static const Taps *make_taps(const Axis *axis, Scratch *scratch)
{
    size_t most_taps = 2 * (size_t)ceil(axis->radius) + 2;
    size_t per_output = sizeof(Taps) + most_taps / 2 * sizeof(WeightPair);
    double *responses =
        scratch_reserve(scratch, SLOT_TABLE, most_taps * sizeof(double) + axis->count * per_output);
    if (!responses)
        return NULL;
    Taps *taps = (Taps *)(responses + most_taps);
    if (axis->filter < FILTER_BILINEAR)
        fill_nearest_taps(taps, axis);
    else
        fill_filter_taps(taps, (WeightPair *)(taps + axis->count), responses, axis);
    return taps;
}

/* Turned on its side, a horizontal pass is a vertical one, which vectors do without shuffles. */
static Status blend_columns(const Image *to, const Image *from, const Taps *taps, Scratch *scratch,
                            const Simd *simd)
{
    int rows = min_int(STRIP_ROWS, to->height);
    Image strips = scratch_image(scratch, SLOT_STRIPS, rows, from->width + to->width);
    if (!strips.pixels)
        return NO_MEMORY;
    Image turned_in = part_of(&strips, (Rect){0, 0, rows, from->width});
    Image turned_out = part_of(&strips, (Rect){0, from->width, rows, to->width});
    FOR_EACH_BLOCK(y, to->height, rows) {
        Image in = part_of(from, (Rect){0, y, from->width, rows});
        Image out = part_of(to, (Rect){0, y, to->width, rows});
        simd->transpose(&turned_in, &in);
        simd->blend(&turned_out, &turned_in, taps);
        simd->transpose(&out, &turned_out);
    }
    return DONE;
}

Status resample(const Image *to, const Image *from, const Step *step, Rect wanted, Scratch *scratch,
                const Simd *simd)
{
    Axis axis = axis_of(step, wanted);
    const Taps *taps = make_taps(&axis, scratch);
    if (!taps)
        return NO_MEMORY;
    if (step->kind == STEP_RESIZE_X)
        return blend_columns(to, from, taps, scratch, simd);
    simd->blend(to, from, taps);
    return DONE;
}
