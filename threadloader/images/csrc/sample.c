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
    bool has_spare_bytes; /* after the channels of the source's last pixel too */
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

/* Copies pixels that lie `column` bytes apart, and their channels `channel`, into row `y`. */
static void take_row(Work *work, int y, const uint8_t *in, ptrdiff_t column, ptrdiff_t channel)
{
    uint8_t *restrict out = row_of(&work->image, y);
    const int count = work->image.width;
    if (column == 3 && channel == 1) {
        work->recipe->simd->widen(out, in, count);
    } else if (column == PIXEL_BYTES && channel == 1 && work->has_spare_bytes) {
        memcpy(out, in, (size_t)count * PIXEL_BYTES);
    } else if (column == 1 && channel == 0) {
        for (int x = 0; x < count; x++)
            put_pixel(out, x, pixel_of(in[x], in[x], in[x]));
    } else {
        for (int x = 0; x < count; x++, in += column)
            put_pixel(out, x, pixel_of(in[0], in[channel], in[2 * channel]));
    }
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
    for (int y = 0; y < part.height; y++) {
        const uint8_t *row = source->data + (part.y + y) * source->strides[0];
        take_row(work, y, row + part.x * source->strides[1], source->strides[1], source->strides[2]);
    }
    return DONE;
}

/* Only the rows down to the crop's last, and the columns up to its last. Alpha is dropped. */
static Status load_scanlines(Work *work, const Scanlines *lines)
{
    Status status = resolve(work, lines->width, lines->height);
    if (status != DONE)
        return status;
    find_regions(&work->regions, &work->steps);
    const Rect part = work->regions.needed[0];
    const int width = part.x + part.width, channels = lines->channels;
    const size_t room = png_row_room(width, channels);
    uint8_t *rows = scratch_reserve(work->scratch, SLOT_STRIPS, 2 * room);
    work->image = scratch_image(work->scratch, SLOT_IMAGE_A, part.width, part.height);
    if (!rows || !work->image.pixels)
        return NO_MEMORY;
    memset(rows, 0, 2 * room);
    for (int y = png_first_row(lines, part.y); y < part.y + part.height; y++) {
        uint8_t *row = rows + (y & 1) * room;
        if (!png_unfilter(row, rows + (~y & 1) * room, lines, y, width))
            return DECLINED;
        if (y >= part.y)
            take_row(work, y - part.y, row + (size_t)part.x * channels, channels, channels > 1);
    }
    return DONE;
}

Status make_sample(const Output *output, const Source *source, const Recipe *recipe, Timing *timing)
{
    Work work;
    work.recipe = recipe;
    work.program = source->program;
    work.has_spare_bytes = source->lines.data;
    if (!(work.scratch = scratch_of_thread()))
        return NO_MEMORY;
    double mark = monotonic_seconds();
    Status status = source->is_jpeg      ? load_jpeg(&work, source->data, source->size)
                    : source->lines.data ? load_scanlines(&work, &source->lines)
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
