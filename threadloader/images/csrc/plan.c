#include "plan.h"

#define AREA_ATTEMPTS 10
#define EXP_ERROR 2.5e-7 /* torch's exp is within one place of a float, and this is over two */

#define DRAWING_OPS                                                                                \
    (1u << OP_RANDOM_CROP | 1u << OP_RANDOM_AREA | 1u << OP_JITTER | 1u << OP_CHANCE | 1u << OP_PICK)

static double uniform(const Draws *draws, double low, double high)
{
    return twister_uniform(draws->twister, draws->flavour, (float)low, (float)high);
}

static Status emit(Drawn *drawn, Op op, double width, double height)
{
    if (!is_side(width) || !is_side(height) || fmax(width, height) >= MOST_RANGE)
        return BAD_SIZE;
    if (drawn->count == MAX_OPS)
        return DECLINED;
    drawn->ops[drawn->count++] = op;
    drawn->width = (int)width, drawn->height = (int)height;
    return DONE;
}

static Status crop(Drawn *drawn, double left, double top, double width, double height)
{
    if (left < 0 || top < 0 || left + width > drawn->width || top + height > drawn->height)
        return CROP_TOO_LARGE;
    return emit(drawn, (Op){OP_CROP, {left, top, width, height}}, width, height);
}

static Status pad(Drawn *drawn, Op op)
{
    const double *a = op.argument;
    return emit(drawn, op, drawn->width + a[0] + a[2], drawn->height + a[1] + a[3]);
}

/* Like torchvision, this adds what is missing to the least size on both sides. */
static Status pad_to(Drawn *drawn, const double *a)
{
    double x = fmax(a[6] - (drawn->width + a[0] + a[2]), 0);
    double y = fmax(a[7] - (drawn->height + a[1] + a[3]), 0);
    if (a[0] + a[1] + a[2] + a[3] + x + y == 0)
        return DONE;
    return pad(drawn, (Op){OP_PAD, {a[0] + x, a[1] + y, a[2] + x, a[3] + y, a[4], a[5]}});
}

static Status resize(Drawn *drawn, double width, double height, const double *a)
{
    if (width == drawn->width && height == drawn->height)
        return DONE;
    return emit(drawn, (Op){OP_RESIZE, {width, height, a[2], a[3]}}, width, height);
}

static Status resize_short_side(Drawn *drawn, const double *a)
{
    bool upright = drawn->width <= drawn->height;
    double short_side = min_int(drawn->width, drawn->height);
    double long_side = max_int(drawn->width, drawn->height), limit = a[1];
    if (a[0] > 0) {
        long_side = floor(a[0] * long_side / short_side);
        short_side = a[0];
    }
    if (a[0] == 0 || (limit > 0 && long_side > limit)) {
        short_side = floor(limit * short_side / long_side);
        long_side = limit;
    }
    return resize(drawn, upright ? short_side : long_side, upright ? long_side : short_side, a);
}

/* rint rounds halves to even, as Python does. */
static Status center_crop(Drawn *drawn, double width, double height)
{
    double x = fmax(width - drawn->width, 0) / 2, y = fmax(height - drawn->height, 0) / 2;
    Status status = DONE;
    if (x + y > 0)
        status = pad(drawn, (Op){OP_PAD, {floor(x), floor(y), ceil(x), ceil(y)}});
    double left = rint((drawn->width - width) / 2), top = rint((drawn->height - height) / 2);
    return status == DONE ? crop(drawn, left, top, width, height) : status;
}

static Status random_crop(Drawn *drawn, const double *a, Twister *twister)
{
    int spare_x = drawn->width - (int)a[0], spare_y = drawn->height - (int)a[1];
    bool as_v2 = a[2];
    if (spare_x < 0 || spare_y < 0)
        return CROP_TOO_LARGE;
    if (!spare_x && !spare_y)
        return as_v2 ? DONE : crop(drawn, 0, 0, a[0], a[1]);
    int top = spare_y || !as_v2 ? twister_up_to(twister, spare_y) : 0;
    int left = spare_x || !as_v2 ? twister_up_to(twister, spare_x) : 0;
    return crop(drawn, left, top, a[0], a[1]);
}

static double ratio_for(double area, double power, const Draws *draws)
{
    double ratio = exp(power), low = ratio * (1 - EXP_ERROR), high = ratio * (1 + EXP_ERROR);
    bool is_clear = rint(sqrt(area * low)) == rint(sqrt(area * high)) &&
                    rint(sqrt(area / low)) == rint(sqrt(area / high));
    return is_clear ? ratio : draws->exp(draws->context, power);
}

static Status random_area(Drawn *drawn, const double *a, const Draws *draws)
{
    double full_width = drawn->width, full_height = drawn->height;
    for (int attempt = 0; attempt < AREA_ATTEMPTS; attempt++) {
        double area = full_width * full_height * uniform(draws, a[0], a[1]);
        double ratio = ratio_for(area, uniform(draws, a[4], a[5]), draws);
        double width = rint(sqrt(area * ratio)), height = rint(sqrt(area / ratio));
        if (width >= 1 && width <= full_width && height >= 1 && height <= full_height) {
            int top = twister_up_to(draws->twister, (int)(full_height - height));
            int left = twister_up_to(draws->twister, (int)(full_width - width));
            return crop(drawn, left, top, width, height);
        }
    }
    double width = full_width, height = full_height;
    if (full_width / full_height < a[2])
        height = rint(full_width / a[2]);
    else if (full_width / full_height > a[3])
        width = rint(full_height * a[3]);
    return crop(drawn, floor((full_width - width) / 2), floor((full_height - height) / 2), width,
                height);
}

static Status jitter(Drawn *drawn, const double *a, const Draws *draws)
{
    static const Opcode CODES[] = {OP_BRIGHTNESS, OP_CONTRAST, OP_SATURATION, OP_HUE};
    int order[] = {0, 1, 2, 3};
    for (int i = 0; i < 3; i++) { /* as torch.randperm shuffles */
        int other = i + twister_up_to(draws->twister, 3 - i), held = order[i];
        order[i] = order[other], order[other] = held;
    }
    double values[4];
    for (int i = 0; i < 4; i++)
        values[i] = a[2 * i] <= a[2 * i + 1] ? uniform(draws, a[2 * i], a[2 * i + 1]) : NAN;
    if (!isnan(values[3]))
        values[3] = ((int)(values[3] * 255) + 256) % 256;
    Status status = DONE;
    for (int i = 0; i < 4 && status == DONE; i++) {
        Op op = {CODES[order[i]], {values[order[i]], a[8], a[9], a[10]}};
        if (!isnan(op.argument[0]))
            status = emit(drawn, op, drawn->width, drawn->height);
    }
    return status;
}

static Status draw_op(Drawn *drawn, const Op *op, const Draws *draws)
{
    const double *a = op->argument;
    switch ((Opcode)op->code) {
    case OP_CROP:
        return crop(drawn, a[0], a[1], a[2], a[3]);
    case OP_PAD:
        return pad(drawn, *op);
    case OP_RESIZE:
        return resize(drawn, a[0], a[1], a);
    case OP_TRANSPOSE:
        return emit(drawn, *op, drawn->height, drawn->width);
    case OP_WARP:
        return emit(drawn, *op, a[6], a[7]);
    case OP_TABLE:
        return DECLINED;
    case OP_CENTER_CROP:
        return center_crop(drawn, a[0], a[1]);
    case OP_RANDOM_CROP:
        return random_crop(drawn, a, draws->twister);
    case OP_PAD_TO:
        return pad_to(drawn, a);
    case OP_RESIZE_SHORT:
        return resize_short_side(drawn, a);
    case OP_RANDOM_AREA:
        return random_area(drawn, a, draws);
    case OP_JITTER:
        return jitter(drawn, a, draws);
    default:
        return emit(drawn, *op, drawn->width, drawn->height);
    }
}

Status draw_program(Drawn *drawn, Program plan, const Draws *draws)
{
    const ptrdiff_t count = plan.end - plan.ops;
    drawn->count = 0;
    if (min_int(drawn->width, drawn->height) < 1 || max_int(drawn->width, drawn->height) >= MOST_RANGE)
        return BAD_SIZE;
    Status status = DONE;
    for (ptrdiff_t at = 0; at < count && status == DONE; at++) {
        const Op *op = &plan.ops[at];
        if (!op_is_valid(op) || (!draws->twister && DRAWING_OPS >> (int)op->code & 1))
            return DECLINED;
        if (op->code == OP_CHANCE)
            at += uniform(draws, 0, 1) < op->argument[0];
        else if (op->code == OP_PICK)
            at += twister_up_to(draws->twister, (int)op->argument[0] - 1);
        else if (op->code == OP_SKIP)
            at += (ptrdiff_t)op->argument[0];
        else
            status = draw_op(drawn, op, draws);
    }
    return status;
}
