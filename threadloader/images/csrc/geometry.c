#include "geometry.h"

#include <math.h>

static Step *append(Steps *steps, StepKind kind, int width, int height)
{
    Step *step = &steps->step[steps->count++];
    *step = (Step){kind, steps->width, steps->height, width, height, 0, 0, 0, 0, 0, 0, NULL};
    steps->width = width;
    steps->height = height;
    return step;
}

static Status crop(Steps *steps, int x, int y, int width, int height)
{
    if (width < 1 || height < 1)
        return BAD_SIZE;
    if (x < 0 || y < 0 || x + width > steps->width || y + height > steps->height)
        return CROP_TOO_LARGE;
    Step *step = append(steps, STEP_CROP, width, height);
    step->x = x;
    step->y = y;
    return DONE;
}

static Status pad(Steps *steps, const double *a)
{
    double width = steps->width + a[0] + a[2], height = steps->height + a[1] + a[3];
    if (!is_side(width) || !is_side(height))
        return BAD_SIZE;
    if (width != steps->width || height != steps->height) {
        Step *step = append(steps, STEP_PAD, (int)width, (int)height);
        step->x = (int)a[0];
        step->y = (int)a[1];
        step->mode = (Border)a[4];
        step->fill = (uint32_t)a[5];
    }
    return DONE;
}

/* One pass, from the span between `start` and `end`. Pillow holds these two as floats. */
static void resize_along(Steps *steps, StepKind kind, int length, Filter filter, bool is_coarse,
                         float start, float end)
{
    bool along_x = kind == STEP_RESIZE_X;
    if (length == (along_x ? steps->width : steps->height) && start == 0 && end == (float)length)
        return;
    Step *step = append(steps, kind, along_x ? length : steps->width,
                        along_x ? steps->height : length);
    step->mode = filter;
    step->is_coarse = is_coarse;
    step->offset = start;
    step->extent = end - start;
}

static Status resize(Steps *steps, double new_width, double new_height, Filter filter,
                     int rounding, const double *box)
{
    const PassOrder order = (PassOrder)(rounding % COARSE_WEIGHTS);
    const bool is_coarse = rounding >= COARSE_WEIGHTS;
    bool has_box = box[2];
    float left = has_box ? (float)box[0] : 0, top = has_box ? (float)box[1] : 0;
    float right = has_box ? (float)box[2] : (float)steps->width;
    float bottom = has_box ? (float)box[3] : (float)steps->height;
    if (!is_side(new_width) || !is_side(new_height) || left >= right || top >= bottom)
        return BAD_SIZE;
    if (right > (float)steps->width || bottom > (float)steps->height)
        return CROP_TOO_LARGE;
    int width = (int)new_width, height = (int)new_height;
    int lost_x = steps->width - width, lost_y = steps->height - height;
    bool height_first = order == ORDER_BY_REDUCTION       ? lost_y > 2 * lost_x
                        : order == ORDER_UNLESS_VERY_TALL ? steps->height > 100.0 * steps->width
                                                          : false;
    height_first &= lost_y > 0;
    if (height_first)
        resize_along(steps, STEP_RESIZE_Y, height, filter, is_coarse, top, bottom);
    resize_along(steps, STEP_RESIZE_X, width, filter, is_coarse, left, right);
    if (!height_first)
        resize_along(steps, STEP_RESIZE_Y, height, filter, is_coarse, top, bottom);
    return DONE;
}

static Status resolve(Steps *steps, const Op *op)
{
    const double *a = op->argument;
    switch ((Opcode)op->code) {
    case OP_CROP:
        return crop(steps, (int)a[0], (int)a[1], (int)a[2], (int)a[3]);
    case OP_PAD:
        return pad(steps, a);
    case OP_RESIZE:
        return resize(steps, a[0], a[1], (Filter)a[2], (int)a[3], a + 4);
    case OP_FLIP:
        append(steps, a[0] ? STEP_FLIP_Y : STEP_FLIP_X, steps->width, steps->height);
        return DONE;
    case OP_TRANSPOSE:
        append(steps, STEP_TRANSPOSE, steps->height, steps->width);
        return DONE;
    case OP_WARP:
        if (!is_side(a[6]) || !is_side(a[7]))
            return BAD_SIZE;
        append(steps, STEP_EFFECT, (int)a[6], (int)a[7])->op = op;
        return DONE;
    default:
        append(steps, STEP_EFFECT, steps->width, steps->height)->op = op;
        return DONE;
    }
}

/* In units of an Op. */
static ptrdiff_t length_of(const Op *op)
{
    return 1 + (op->code == OP_TABLE ? TABLE_BYTES / (ptrdiff_t)sizeof *op : 0);
}

Status resolve_steps(Steps *steps, Program program, int width, int height)
{
    steps->width = width;
    steps->height = height;
    steps->count = 0;
    Status status = is_side(width) && is_side(height) ? DONE : BAD_SIZE;
    for (const Op *op = program.ops; op < program.end && status == DONE; op += length_of(op))
        status = resolve(steps, op);
    return status;
}

/* A bit for each argument that may have a fraction, and for each that may be negative. */
static const struct {
    unsigned fractional, negative;
} ARGUMENTS[OP_COUNT] = {
    [OP_RESIZE] = {0xF0, 0},  [OP_CHANCE] = {1, 0},     [OP_RANDOM_AREA] = {0x3F, 0x30},
    [OP_BRIGHTNESS] = {1, 1}, [OP_SATURATION] = {1, 1}, [OP_CONTRAST] = {1, 1},
    [OP_SHARPNESS] = {1, 1},  [OP_BLUR] = {1, 0},       [OP_WARP] = {0x3F, 0x3F},
    [OP_JITTER] = {0xFF, 0xC0},
};

bool op_is_valid(const Op *op)
{
    const double *a = op->argument;
    if (!(op->code >= 0 && op->code < OP_COUNT && op->code == floor(op->code)))
        return false;
    Opcode code = (Opcode)op->code;
    for (int i = 0; i < OP_ARGUMENTS; i++) {
        double size = ARGUMENTS[code].negative >> i & 1 ? fabs(a[i]) : a[i];
        if (!(size >= 0 && size <= MAX_SIDE) ||
            !(ARGUMENTS[code].fractional >> i & 1 || size == (int)size))
            return false;
    }
    switch (code) {
    case OP_PAD:
    case OP_PAD_TO:
        return a[4] <= BORDER_SYMMETRIC;
    case OP_RESIZE:
    case OP_RESIZE_SHORT:
        return a[2] <= FILTER_NEAREST_FLOOR && a[3] <= COARSE_WEIGHTS + ORDER_BY_REDUCTION;
    case OP_RANDOM_AREA:
        return a[0] <= a[1] && a[2] > 0 && a[2] <= a[3] && a[4] <= a[5];
    case OP_JITTER:
        return fabs(a[6]) <= 1 && fabs(a[7]) <= 1;
    case OP_PICK:
        return a[0] >= 1;
    case OP_SATURATION:
    case OP_CONTRAST:
    case OP_GREY:
        return a[1] + a[2] + a[3] <= 65536;
    case OP_BLUR:
        return a[0] <= MAX_BLUR_RADIUS;
    case OP_WARP:
        return a[8] == FILTER_NEAREST || a[8] == FILTER_BILINEAR || a[8] == FILTER_BICUBIC;
    default:
        return true;
    }
}

bool program_is_valid(Program program)
{
    int count = 0;
    for (const Op *op = program.ops; op < program.end; op += length_of(op))
        if (++count > MAX_OPS || !op_is_valid(op) || op->code > OP_GREY ||
            length_of(op) > program.end - op)
            return false;
    return true;
}

uint32_t opcodes_in(Program program)
{
    uint32_t bits = 0;
    for (const Op *op = program.ops; op < program.end; op += length_of(op))
        bits |= 1u << (int)op->code;
    return bits;
}

/* The fractions of a pixel at either end of an axis that lie outside the picture. */
typedef struct {
    double before, after;
} Overhang;

static bool resizes(const Step *step)
{
    return step->kind == STEP_RESIZE_X || step->kind == STEP_RESIZE_Y;
}

static bool may_reduce(const Step *step)
{
    int length = step->kind == STEP_RESIZE_X ? step->in_width : step->in_height;
    return (step->mode == FILTER_BILINEAR || step->mode == FILTER_BICUBIC) && step->extent == length;
}

static void leave_out(Step *step, int length, Overhang overhang)
{
    step->offset = overhang.before;
    step->extent = length - overhang.before - overhang.after;
}

/* Makes a span of full-size pixels the reduced ones that cover it, where the picture begins
   `offset` reduced pixels in. */
static Overhang reduce_span(int *start, int *length, int divisor, double offset)
{
    double begin = offset + (double)*start / divisor, end = begin + (double)*length / divisor;
    *start = (int)floor(begin);
    *length = (int)ceil(end) - *start;
    return (Overhang){begin - floor(begin), ceil(end) - end};
}

static Overhang flipped(Overhang overhang) { return (Overhang){overhang.after, overhang.before}; }

int reduce_steps(Steps *steps)
{
    int first = 0;
    for (; first < steps->count && !resizes(&steps->step[first]); first++)
        if (steps->step[first].kind == STEP_PAD || steps->step[first].kind == STEP_EFFECT)
            return 1;
    if (first + 1 >= steps->count || !resizes(&steps->step[first + 1]))
        return 1;
    Step *one = &steps->step[first], *two = one + 1;
    int reduction = min_int(one->in_width / two->width, one->in_height / two->height);
    int divisor = reduction >= 16 ? 8 : reduction >= 8 ? 4 : reduction >= 4 ? 2 : 1;
    if (divisor == 1 || one->kind == two->kind || !may_reduce(one) || !may_reduce(two))
        return 1;

    int corner = 0, width = steps->step[0].in_width, height = steps->step[0].in_height;
    Overhang x = reduce_span(&corner, &width, divisor, 0);
    Overhang y = reduce_span(&corner, &height, divisor, 0);
    for (Step *step = steps->step; step <= two; step++) {
        step->in_width = width;
        step->in_height = height;
        Overhang old_x = x;
        switch (step->kind) {
        case STEP_CROP:
            x = reduce_span(&step->x, &step->width, divisor, x.before);
            y = reduce_span(&step->y, &step->height, divisor, y.before);
            width = step->width, height = step->height;
            break;
        case STEP_RESIZE_X:
            leave_out(step, width, x);
            width = step->width;
            break;
        case STEP_RESIZE_Y:
            leave_out(step, height, y);
            height = step->height;
            break;
        case STEP_TRANSPOSE:
            x = y, y = old_x;
            width = step->in_height, height = step->in_width;
            break;
        case STEP_FLIP_X:
            x = flipped(x);
            break;
        default:
            y = flipped(y);
        }
        step->width = width;
        step->height = height;
    }
    return divisor;
}
