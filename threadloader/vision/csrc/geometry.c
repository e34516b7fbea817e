#include "geometry.h"

#include <math.h>

#define AREA_ATTEMPTS 10

/* SplitMix64 (Steele, Lea and Flood). */
static uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

static double uniform(uint64_t *state, double low, double high)
{
    *state += 0x9E3779B97F4A7C15u;
    return low + (high - low) * ((double)(scramble(*state) >> 11) * 0x1p-53);
}

static int up_to(uint64_t *state, int most) { return min_int((int)uniform(state, 0, most + 1), most); }

static bool is_side(double length) { return length >= 1 && length <= MAX_SIDE; }

static Step *append(Steps *steps, StepKind kind, int width, int height)
{
    Step *step = &steps->step[steps->count++];
    *step = (Step){kind, steps->width, steps->height, width, height, 0, 0, 0, 0, {0, 0}};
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

static Status pad(Steps *steps, int x, int y, double width, double height, Border border,
                  uint32_t fill)
{
    if (!is_side(width) || !is_side(height))
        return BAD_SIZE;
    if (width != steps->width || height != steps->height) {
        Step *step = append(steps, STEP_PAD, (int)width, (int)height);
        step->x = x;
        step->y = y;
        step->mode = border;
        step->fill = fill;
    }
    return DONE;
}

/* Like torchvision, this adds what is missing to the least size on both sides. */
static Status pad_to_least(Steps *steps, const double *a)
{
    double width = steps->width + a[0] + a[2], height = steps->height + a[1] + a[3];
    double more_x = fmax(a[4] - width, 0), more_y = fmax(a[5] - height, 0);
    return pad(steps, (int)(a[0] + more_x), (int)(a[1] + more_y), width + 2 * more_x,
               height + 2 * more_y, (Border)a[6], (uint32_t)a[7]);
}

static Status resize(Steps *steps, double new_width, double new_height, Filter filter,
                     PassOrder order)
{
    if (!is_side(new_width) || !is_side(new_height))
        return BAD_SIZE;
    int width = (int)new_width, height = (int)new_height;
    int lost_x = steps->width - width, lost_y = steps->height - height;
    bool height_first = order == ORDER_BY_REDUCTION       ? lost_y > 2 * lost_x
                        : order == ORDER_UNLESS_VERY_TALL ? steps->height > 100.0 * steps->width
                                                          : false;
    if (height_first && lost_y > 0)
        append(steps, STEP_RESIZE_Y, steps->width, height)->mode = filter;
    if (steps->width != width)
        append(steps, STEP_RESIZE_X, width, steps->height)->mode = filter;
    if (steps->height != height)
        append(steps, STEP_RESIZE_Y, width, height)->mode = filter;
    return DONE;
}

static Status resize_short_side(Steps *steps, const double *a)
{
    bool upright = steps->width <= steps->height;
    double short_side = min_int(steps->width, steps->height);
    double long_side = max_int(steps->width, steps->height), limit = a[1];
    if (a[0] > 0) {
        long_side = floor(a[0] * long_side / short_side);
        short_side = a[0];
    }
    if (a[0] == 0 || (limit > 0 && long_side > limit)) {
        short_side = floor(limit * short_side / long_side);
        long_side = limit;
    }
    return resize(steps, upright ? short_side : long_side, upright ? long_side : short_side,
                  (Filter)a[2], (PassOrder)a[3]);
}

/* rint rounds halves to even, as Python does. */
static Status center_crop(Steps *steps, int width, int height)
{
    int more_x = max_int(width - steps->width, 0), more_y = max_int(height - steps->height, 0);
    pad(steps, more_x / 2, more_y / 2, steps->width + more_x, steps->height + more_y,
        BORDER_CONSTANT, 0);
    return crop(steps, (int)rint((steps->width - width) / 2.0),
                (int)rint((steps->height - height) / 2.0), width, height);
}

static Status random_crop(Steps *steps, int width, int height, uint64_t *state)
{
    if (width > steps->width || height > steps->height)
        return CROP_TOO_LARGE;
    int y = up_to(state, steps->height - height), x = up_to(state, steps->width - width);
    return crop(steps, x, y, width, height);
}

static Status random_area(Steps *steps, const double *a, uint64_t *state)
{
    double full_width = steps->width, full_height = steps->height;
    for (int attempt = 0; attempt < AREA_ATTEMPTS; attempt++) {
        double area = full_width * full_height * uniform(state, a[0], a[1]);
        double ratio = exp(uniform(state, log(a[2]), log(a[3])));
        double width = rint(sqrt(area * ratio)), height = rint(sqrt(area / ratio));
        if (width >= 1 && width <= full_width && height >= 1 && height <= full_height)
            return random_crop(steps, (int)width, (int)height, state);
    }
    int width = steps->width, height = steps->height;
    if (full_width / full_height < a[2])
        height = (int)rint(full_width / a[2]);
    else if (full_width / full_height > a[3])
        width = (int)rint(full_height * a[3]);
    return crop(steps, (steps->width - width) / 2, (steps->height - height) / 2, width, height);
}

static Status resolve(Steps *steps, const Op *op, uint64_t *state)
{
    const double *a = op->argument;
    switch ((Opcode)op->code) {
    case OP_CROP:
        return crop(steps, (int)a[0], (int)a[1], (int)a[2], (int)a[3]);
    case OP_PAD:
        return pad_to_least(steps, a);
    case OP_RESIZE:
        return resize(steps, a[0], a[1], (Filter)a[2], (PassOrder)a[3]);
    case OP_FLIP:
        if (uniform(state, 0, 1) < a[1])
            append(steps, a[0] ? STEP_FLIP_Y : STEP_FLIP_X, steps->width, steps->height);
        return DONE;
    case OP_TRANSPOSE:
        append(steps, STEP_TRANSPOSE, steps->height, steps->width);
        return DONE;
    case OP_CENTER_CROP:
        return center_crop(steps, (int)a[0], (int)a[1]);
    case OP_RANDOM_CROP:
        return random_crop(steps, (int)a[0], (int)a[1], state);
    case OP_RESIZE_SHORT:
        return resize_short_side(steps, a);
    default:
        return random_area(steps, a, state);
    }
}

Status resolve_steps(Steps *steps, const Op *ops, int count, int width, int height, uint64_t key,
                     uint64_t position)
{
    uint64_t state = scramble(scramble(key) + position);
    steps->width = width;
    steps->height = height;
    steps->count = 0;
    Status status = is_side(width) && is_side(height) ? DONE : BAD_SIZE;
    for (int i = 0; i < count && status == DONE; i++)
        status = resolve(steps, &ops[i], &state);
    return status;
}

static bool op_is_valid(const Op *op)
{
    const double *a = op->argument;
    if (!(op->code >= 0 && op->code < OP_COUNT && op->code == floor(op->code)))
        return false;
    Opcode code = (Opcode)op->code;
    for (int i = 0; i < OP_ARGUMENTS; i++) {
        bool may_have_fraction = code == OP_RANDOM_AREA || code == OP_FLIP;
        if (!(a[i] >= 0 && a[i] <= MAX_SIDE) || !(may_have_fraction || a[i] == floor(a[i])))
            return false;
    }
    if (code == OP_PAD)
        return a[6] <= BORDER_SYMMETRIC;
    if (code == OP_RESIZE || code == OP_RESIZE_SHORT)
        return a[2] <= FILTER_BICUBIC && a[3] <= ORDER_BY_REDUCTION;
    return code != OP_RANDOM_AREA || (a[0] <= a[1] && a[2] > 0 && a[2] <= a[3]);
}

bool program_is_valid(const Op *ops, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!op_is_valid(&ops[i]))
            return false;
    return count <= MAX_OPS;
}

static bool resizes(const Step *step)
{
    return step->kind == STEP_RESIZE_X || step->kind == STEP_RESIZE_Y;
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
        if (steps->step[first].kind == STEP_PAD)
            return 1;
    if (first + 1 >= steps->count || !resizes(&steps->step[first + 1]))
        return 1;
    Step *one = &steps->step[first], *two = one + 1;
    int reduction = min_int(one->in_width / two->width, one->in_height / two->height);
    int divisor = reduction >= 16 ? 8 : reduction >= 8 ? 4 : reduction >= 4 ? 2 : 1;
    if (divisor == 1 || min_int(one->mode, two->mode) < FILTER_BILINEAR)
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
            step->overhang = x, width = step->width;
            break;
        case STEP_RESIZE_Y:
            step->overhang = y, height = step->height;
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
