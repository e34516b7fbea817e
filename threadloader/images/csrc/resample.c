#include "resample.h"

#include <math.h>

/* Rows that the horizontal pass turns on their side at once: they stay in the first cache. */
#define STRIP_ROWS 16
#define PI 3.14159265358979323846

/* A resize along one axis, of which only `count` outputs from `start` on are wanted. */
typedef struct {
    Filter filter;
    bool is_coarse;
    int in_length, out_length, start, count;
    double offset;  /* where in the input the first output pixel begins */
    double scale;   /* input pixels per output pixel */
    double stretch; /* antialiasing widens the filter by this factor */
    double radius;  /* of the widened filter, in input pixels */
} Axis;

/* How far each filter reaches. The nearest ones read within the span of the bilinear one. */
static const double SUPPORT[] = {
    [FILTER_NEAREST] = 1, [FILTER_LANCZOS] = 3,   [FILTER_BILINEAR] = 1,  [FILTER_BICUBIC] = 2,
    [FILTER_BOX] = 0.5,   [FILTER_HAMMING] = 1,   [FILTER_MKS2013] = 2.5, [FILTER_MKS2021] = 4.5,
    [FILTER_NEAREST_FLOOR] = 1,
};

static Axis axis_of(const Step *step, Rect wanted)
{
    bool along_x = step->kind == STEP_RESIZE_X;
    Axis axis = {
        .filter = step->mode,
        .is_coarse = step->is_coarse,
        .in_length = along_x ? step->in_width : step->in_height,
        .out_length = along_x ? step->width : step->height,
        .start = along_x ? wanted.x : wanted.y,
        .count = along_x ? wanted.width : wanted.height,
    };
    axis.offset = step->offset;
    axis.scale = step->extent / axis.out_length;
    axis.stretch = fmax(axis.scale, 1);
    axis.radius = axis.stretch * SUPPORT[axis.filter];
    return axis;
}

static double square(double x) { return x * x; }

static double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

/* The order of the operations decides the last bit of a weight, so it is Pillow's. */
static double response(Filter filter, double distance)
{
    const double a = -0.5, x = fabs(distance);
    if (filter == FILTER_BOX)
        return distance > -0.5 && distance <= 0.5;
    if (x >= SUPPORT[filter])
        return 0;
    switch (filter) {
    case FILTER_BILINEAR:
        return 1 - x;
    case FILTER_BICUBIC: /* Keys' cubic */
        return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;
    case FILTER_LANCZOS:
        return sinc(x) * sinc(x / 3);
    case FILTER_HAMMING:
        return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * cos(x * PI));
    case FILTER_MKS2013: /* Costella's Magic Kernel Sharp */
        return x < 0.5   ? 17.0 / 16 - 7.0 / 4 * square(x)
               : x < 1.5 ? (1 - x) * (7.0 / 4 - x)
                         : -1.0 / 8 * square(x - 2.5);
    default:
        return x < 0.5   ? 577.0 / 576 - 239.0 / 144 * square(x)
               : x < 1.5 ? 35.0 / 36 * (x - 1) * (x - 239.0 / 140)
               : x < 2.5 ? 1.0 / 6 * (x - 2) * (65.0 / 24 - x)
               : x < 3.5 ? 1.0 / 36 * (x - 3) * (x - 15.0 / 4)
                         : -1.0 / 288 * square(x - 4.5);
    }
}

static double center_of(const Axis *axis, int output)
{
    return axis->offset + (output + 0.5) * axis->scale;
}

static int first_input(const Axis *axis, int output)
{
    return clamp_int((int)(center_of(axis, output) - axis->radius + 0.5), 0, axis->in_length - 1);
}

static int end_input(const Axis *axis, int output)
{
    int end = (int)(center_of(axis, output) + axis->radius + 0.5);
    return clamp_int(end, first_input(axis, output) + 1, axis->in_length);
}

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
    static const WeightQuad whole = {.high = {1 << (WEIGHT_BITS - WEIGHT_LOW_BITS)},
                                     .digits = {{1 << (WEIGHT_BITS - 16)}}};
    int origin = first_input(axis, axis->start), end = axis->start + axis->count;
    int last = end_input(axis, end - 1) - 1;
    float float_scale = (float)axis->in_length / (float)axis->out_length; /* as torch has it */
    /* Pillow adds up the steps, and the rounding of that sum decides the ties. */
    double position = axis->offset + axis->scale * 0.5;
    for (int output = 0; output < end; output++, position += axis->scale) {
        if (output < axis->start)
            continue;
        int input = axis->filter == FILTER_NEAREST ? (int)position : (int)(output * float_scale);
        *taps++ = (Taps){clamp_int(input, origin, last) - origin, 1, &whole};
    }
}

static void put_weight(WeightQuad *quad, int tap, int32_t weight)
{
    quad->high[tap] = (int16_t)(weight >> WEIGHT_LOW_BITS);
    quad->low[tap] = (int16_t)(weight & ((1 << WEIGHT_LOW_BITS) - 1));
    /* A digit from 128 on is negative, and the next higher one makes up for that. */
    quad->digits[0][tap] = (int8_t)((weight + 0x8080) >> 16);
    quad->digits[1][tap] = (int8_t)((weight + 0x80) >> 8);
    quad->digits[2][tap] = (int8_t)weight;
}

/* One output's weights, which add up to one. Returns their number. */
static int find_weights(double *weights, const Axis *axis, int output)
{
    int first = first_input(axis, output), count = end_input(axis, output) - first;
    double center = center_of(axis, output), shrink = 1 / axis->stretch, total = 0;
    for (int tap = 0; tap < count; tap++)
        total += weights[tap] = response(axis->filter, (tap + first - center + 0.5) * shrink);
    for (int tap = 0; tap < count; tap++)
        weights[tap] = total ? weights[tap] / total : 0;
    return count;
}

/* As many bits as leave the greatest weight of the whole axis within 16. */
static int coarse_bits(double *weights, const Axis *axis)
{
    double greatest = 0;
    for (int output = 0; output < axis->out_length; output++)
        for (int tap = find_weights(weights, axis, output); tap--;)
            greatest = weights[tap] > greatest ? weights[tap] : greatest;
    int bits = 0;
    while (bits < WEIGHT_BITS && 0.5 + greatest * (2 << bits) < 1 << 15)
        bits++;
    return bits;
}

static void fill_filter_taps(Taps *taps, WeightQuad *quads, double *weights, const Axis *axis)
{
    const int origin = first_input(axis, axis->start);
    const int bits = axis->is_coarse ? coarse_bits(weights, axis) : WEIGHT_BITS;
    for (int output = axis->start; output < axis->start + axis->count; output++) {
        int count = find_weights(weights, axis, output);
        quads[(count - 1) / 4] = (WeightQuad){{0}, {0}, {{0}}};
        for (int tap = 0; tap < count; tap++) {
            double exact = weights[tap] * (1 << bits);
            int32_t weight = (int32_t)(exact + copysign(0.5, exact));
            put_weight(&quads[tap / 4], tap % 4, weight * (1 << (WEIGHT_BITS - bits)));
        }
        *taps++ = (Taps){first_input(axis, output) - origin, count, quads};
        quads += (count + 3) / 4;
    }
}

static const Taps *make_taps(const Axis *axis, Scratch *scratch)
{
    size_t most_taps = 2 * (size_t)ceil(axis->radius) + 2;
    size_t per_output = sizeof(Taps) + (most_taps + 3) / 4 * sizeof(WeightQuad);
    double *weights =
        scratch_reserve(scratch, SLOT_TABLE, most_taps * sizeof(double) + axis->count * per_output);
    if (!weights)
        return NULL;
    Taps *taps = (Taps *)(weights + most_taps);
    if (is_nearest(axis->filter))
        fill_nearest_taps(taps, axis);
    else
        fill_filter_taps(taps, (WeightQuad *)(taps + axis->count), weights, axis);
    return taps;
}

/* Turned on its side, a horizontal pass is a vertical one, which any vectors can do. */
static Status blend_columns(const Image *to, const Image *from, const Taps *taps, Scratch *scratch,
                            const Simd *simd)
{
    if (simd->blend_across && simd->blend_across(to, from, taps, scratch))
        return DONE;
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
