#include "baseline.h"

#define PLANE_MARGIN 64 /* bytes on either side of a row, for vectors and the repeated edge */

/* One component of the decoded columns. It holds two rows of units, used by turns, since the last
   row of pixels of one needs chroma from the next. */
typedef struct {
    int across, down; /* blocks in a unit */
    int row_blocks;   /* an even number */
    ptrdiff_t stride;
    JBLOCKROW blocks;
    uint8_t *levels;
    const jpeg_component_info *component;
} Plane;

bool is_common_baseline(j_decompress_ptr info)
{
    const jpeg_component_info *luma = info->comp_info;
    if (info->scale_denom != 1 || !has_one_huffman_scan(info))
        return false;
    if (info->num_components == 1)
        return true;
    if (info->comps_in_scan != 3 || info->cur_comp_info[0] != luma)
        return false;
    for (int i = 1; i < 3; i++)
        if (luma[i].MCU_blocks != 1 || info->cur_comp_info[i] != &luma[i])
            return false;
    /* libjpeg does not smooth chroma of one or two columns. */
    return info->jpeg_color_space == JCS_YCbCr && luma->h_samp_factor <= 2 &&
           luma->v_samp_factor <= luma->h_samp_factor && luma[1].downsampled_width > 2;
}

static uint8_t *levels_at(const Plane *plane, int y)
{
    return plane->levels + (y & (2 * DCTSIZE * plane->down - 1)) * plane->stride;
}

static bool make_planes(Plane *planes, j_decompress_ptr info, int units, Scratch *scratch)
{
    size_t block_bytes = 0, level_bytes = 0;
    for (int i = 0; i < info->num_components; i++) {
        Plane *plane = &planes[i];
        plane->component = &info->comp_info[i];
        plane->across = plane->component->MCU_width;
        plane->down = plane->component->MCU_height;
        plane->row_blocks = (units * plane->across + 1) / 2 * 2;
        plane->stride = plane->row_blocks * DCTSIZE + 2 * PLANE_MARGIN;
        block_bytes += (size_t)plane->row_blocks * plane->down * sizeof(JBLOCK);
        level_bytes += (size_t)plane->stride * 2 * DCTSIZE * plane->down;
    }
    JBLOCKROW blocks = scratch_reserve(scratch, SLOT_STRIPS, block_bytes + level_bytes);
    if (!blocks)
        return false;
    uint8_t *levels = (uint8_t *)memset(blocks, 0, block_bytes) + block_bytes;
    for (Plane *plane = planes; plane < planes + info->num_components; plane++) {
        plane->blocks = blocks;
        plane->levels = levels + PLANE_MARGIN;
        blocks += plane->row_blocks * plane->down;
        levels += plane->stride * 2 * DCTSIZE * plane->down;
    }
    return true;
}

static void skip_units(j_decompress_ptr info, UnitReader read_unit, int count)
{
    while (count--)
        read_unit(info, NULL);
}

static void read_units(j_decompress_ptr info, UnitReader read_unit, const Plane *planes, int count)
{
    JBLOCKROW blocks[D_MAX_BLOCKS_IN_MCU];
    int steps[D_MAX_BLOCKS_IN_MCU], members = 0;
    for (const Plane *plane = planes; plane < planes + info->num_components; plane++) {
        for (int y = 0; y < plane->down; y++) {
            for (int x = 0; x < plane->across; x++, members++) {
                blocks[members] = plane->blocks + y * plane->row_blocks + x;
                steps[members] = plane->across;
            }
        }
    }
    while (count--) {
        read_unit(info, blocks);
        for (int i = 0; i < members; i++)
            blocks[i] += steps[i];
    }
}

/* Row `row` of units, which begins with `first_unit`, from its coefficients to its levels. */
static bool invert_row(const Plane *plane, int row, int first_unit, const JpegLoops *loops)
{
    int first_y = row * plane->down * DCTSIZE;
    for (int y = 0; y < plane->down; y++)
        if (!loops->inverse_dct(levels_at(plane, first_y + y * DCTSIZE), plane->stride,
                                plane->blocks[y * plane->row_blocks], plane->row_blocks,
                                plane->component->quant_table->quantval))
            return false;
    /* The smoothing of chroma reads one level past the picture. */
    int end = (int)plane->component->downsampled_width - first_unit * plane->across * DCTSIZE;
    end = min_int(end, plane->row_blocks * DCTSIZE);
    for (int y = 0; y < plane->down * DCTSIZE; y++) {
        uint8_t *levels = levels_at(plane, first_y + y);
        levels[-1] = levels[0];
        levels[end] = levels[end - 1];
    }
    return true;
}

/* `count` pixels of row `y`, from the planes' column `x` on, which is even. */
static void convert_row(uint8_t *to, const Plane *planes, bool is_grey, int x, int y, int count,
                        const JpegLoops *loops)
{
    Components from = {levels_at(planes, y) + x, {0}, {0}, planes->across, planes->down};
    for (int i = 0; i < 2 && !is_grey; i++) {
        const Plane *plane = &planes[i + 1];
        int own = y >> (from.down - 1), last = (int)plane->component->downsampled_height - 1;
        int other = from.down == 1 ? own : clamp_int(y & 1 ? own + 1 : own - 1, 0, last);
        from.chroma[i] = levels_at(plane, own) + (x >> (from.across - 1));
        from.next_chroma[i] = levels_at(plane, other) + (x >> (from.across - 1));
    }
    loops->to_pixels(to, &from, count);
}

Status baseline_decode(j_decompress_ptr info, Rect part, Scratch *scratch, const JpegLoops *loops,
                       Image *image)
{
    /* Where chroma is halved, a pixel needs that of its neighbours too. */
    const int reach_x = info->comp_info->MCU_width - 1, unit_width = DCTSIZE << reach_x;
    const int reach_y = info->comp_info->MCU_height - 1, unit_height = DCTSIZE << reach_y;
    const int right = part.x + part.width, bottom = part.y + part.height;
    const int first = max_int(part.x - reach_x, 0) / unit_width;
    const int units =
        (min_int(right + reach_x, (int)info->image_width) - 1) / unit_width + 1 - first;
    const int first_row = max_int(part.y - reach_y, 0) / unit_height;
    const int last_row = (min_int(bottom + reach_y, (int)info->image_height) - 1) / unit_height;
    const UnitReader read_unit =
        huffman_start(info, first * unit_width, units * unit_width, scratch);

    Plane planes[3];
    const int left = part.x & ~1, count = (right - left + JPEG_RUN - 1) / JPEG_RUN * JPEG_RUN;
    Image decoded = scratch_image(scratch, SLOT_IMAGE_A, count, part.height);
    if (!read_unit || !decoded.pixels || !make_planes(planes, info, units, scratch))
        return NO_MEMORY;
    const int across = (int)info->MCUs_per_row;
    for (int row = first_row, y = part.y; row <= last_row; row++) {
        skip_units(info, read_unit, row == first_row ? row * across + first : across - units);
        read_units(info, read_unit, planes, units);
        for (int i = 0; i < info->num_components; i++)
            if (!invert_row(&planes[i], row, first, loops))
                info->err->error_exit((j_common_ptr)info);
        for (; y < bottom && (row == last_row || y < (row + 1) * unit_height - reach_y); y++)
            convert_row(row_of(&decoded, y - part.y), planes, info->num_components == 1,
                        left - first * unit_width, y, count, loops);
    }
    *image = part_of(&decoded, (Rect){part.x - left, 0, part.width, part.height});
    return DONE;
}
