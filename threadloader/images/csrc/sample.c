#include "sample.h"

#include "jpeg.h"
#include "render.h"

typedef struct {
    const Recipe *recipe;
    Program program;
    Scratch *scratch;
    Steps steps;
    Regions regions;
    Image image;
} Work;

/* Seconds since `*mark`, which moves on to now. */
static double lap(double *mark)
{
    double before = *mark;
    *mark = monotonic_seconds();
    return *mark - before;
}

static Status resolve(Work *work, int width, int height)
{
    const Recipe *recipe = work->recipe;
    Steps *steps = &work->steps;
    Status status = resolve_steps(steps, work->program, width, height);
    if (status == DONE && (steps->width != recipe->width || steps->height != recipe->height))
        return WRONG_OUTPUT_SIZE;
    return status;
}

static Status load_jpeg(Work *work, const uint8_t *data, size_t size)
{
    Jpeg jpeg;
    Status status = jpeg_open(&jpeg, data, size, work->recipe->max_pixels);
    if (status != DONE)
        return status;
    status = resolve(work, (int)jpeg.info.image_width, (int)jpeg.info.image_height);
    if (status == DONE) {
        int divisor = work->recipe->reduced_decode ? reduce_steps(&work->steps) : 1;
        find_regions(&work->regions, &work->steps);
        status = jpeg_decode(&jpeg, work->regions.needed[0], divisor, work->scratch,
                             work->recipe->simd, &work->image);
    }
    jpeg_close(&jpeg);
    return status;
}

static Status load_pixels(Work *work, const Source *source)
{
    Status status = resolve(work, source->width, source->height);
    if (status != DONE)
        return status;
    find_regions(&work->regions, &work->steps);
    Rect part = work->regions.needed[0];
    if (source->is_padded) {
        Image whole = {(uint8_t *)source->data, source->strides[0], source->width, source->height};
        work->image = part_of(&whole, part);
        return DONE;
    }
    work->image = scratch_image(work->scratch, SLOT_IMAGE_A, part.width, part.height);
    if (!work->image.pixels)
        return NO_MEMORY;
    const ptrdiff_t column = source->strides[1], channel = source->strides[2];
    for (int y = 0; y < part.height; y++) {
        const uint8_t *row = source->data + (part.y + y) * source->strides[0] + part.x * column;
        uint8_t *out = row_of(&work->image, y);
        if (column == 3 && channel == 1) {
            work->recipe->simd->widen(out, row, part.width);
            continue;
        }
        for (int x = 0; x < part.width; x++, out += PIXEL_BYTES) {
            const uint8_t *in = row + x * column;
            uint8_t red = in[0], green = in[channel], blue = in[2 * channel];
            out[0] = red, out[1] = green, out[2] = blue, out[3] = 0;
        }
    }
    return DONE;
}

Status make_sample(const Output *output, const Source *source, const Recipe *recipe, Timing *timing)
{
    Work work;
    work.recipe = recipe;
    work.program = source->program;
    if (!(work.scratch = scratch_of_thread()))
        return NO_MEMORY;
    double mark = monotonic_seconds();
    Status status = source->is_jpeg ? load_jpeg(&work, source->data, source->size)
                                    : load_pixels(&work, source);
    timing->decode += lap(&mark);
    if (status == DONE)
        status = render(&work.image, &work.steps, &work.regions, work.scratch, recipe->simd);
    if (status == DONE)
        recipe->simd->store(output, &work.image);
    scratch_trim(work.scratch);
    timing->transform += lap(&mark);
    return status;
}
