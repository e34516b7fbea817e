#include "jpeg.h"

#include <string.h>

#include "baseline.h"

#ifndef JCS_EXTENSIONS
#error "threadloader needs libjpeg-turbo, not another libjpeg"
#endif

#define MAX_SCANS 500 /* as in decoding.py, which words the refusal */
#define ROWS_AT_ONCE 16
/* Upsampled chroma is wrong at the edge of a cropped decode, so this much more is decoded. */
#define CHROMA_MARGIN 16
#define TRIAL_SIDE 64
#define SKIPPED_AT_ONCE 256

enum { MARKER_RST0 = 0xD0, MARKER_RST7 = 0xD7, MARKER_SOI, MARKER_EOI, MARKER_SOS };

/* Whether every FF among so many bytes is followed by 00. With no branch, so that it is vectorised. */
static bool is_all_data(const uint8_t *at)
{
    uint8_t after_marks = 0;
    for (int i = 0; i < SKIPPED_AT_ONCE; i++)
        after_marks |= (uint8_t)-(at[i] == 0xFF) & at[i + 1];
    return !after_marks;
}

/* The marker that ends the compressed data at `at`, or `end`. */
static const uint8_t *skip_scan(const uint8_t *at, const uint8_t *end)
{
    while (end - at > SKIPPED_AT_ONCE && is_all_data(at))
        at += SKIPPED_AT_ONCE;
    while ((at = memchr(at, 0xFF, (size_t)(end - at))) && end - at >= 2) {
        bool restart = at[1] >= MARKER_RST0 && at[1] <= MARKER_RST7;
        if (at[1] != 0 && at[1] != 0xFF && !restart)
            return at;
        at++;
    }
    return end;
}

/* A cropped decode stops early and would miss a cut, so the markers are followed to the end here.
   Returns how many segments follow the first scan, or -1 for a file that is not whole. */
static int segments_after_first_scan(const uint8_t *data, size_t size)
{
    const uint8_t *at = data + 2, *end = data + size;
    int scans = 0, later_segments = 0;
    while (end - at >= 2 && at[0] == 0xFF && scans <= MAX_SCANS) {
        int marker = at[1];
        if (marker == 0xFF) {
            at++;
            continue;
        }
        if (marker == MARKER_EOI)
            return scans ? later_segments : -1;
        ptrdiff_t length = end - at >= 4 ? at[2] << 8 | at[3] : 0;
        bool has_length = marker >= 0xC0 && (marker < MARKER_RST0 || marker > MARKER_EOI);
        if (!has_length || length < 2 || length > end - at - 2)
            break;
        at += 2 + length;
        later_segments += scans > 0;
        if (marker == MARKER_SOS) {
            scans++;
            at = skip_scan(at, end);
        }
    }
    return -1;
}

static void escape(j_common_ptr info)
{
    longjmp(((Jpeg *)((char *)info->err - offsetof(Jpeg, errors)))->escape, 1);
}

/* Pillow passes over libjpeg's warnings too. */
static void keep_quiet(j_common_ptr info, int level)
{
    info->err->num_warnings += level < 0;
}

static struct jpeg_error_mgr *catch_errors(Jpeg *jpeg)
{
    jpeg_std_error(&jpeg->errors);
    jpeg->errors.error_exit = escape;
    jpeg->errors.emit_message = keep_quiet;
    return &jpeg->errors;
}

/* Older releases do not smooth chroma that is halved in height alone, or round it otherwise. */
static bool upsamples_as_pillow(const struct jpeg_decompress_struct *info)
{
    for (int i = 0; i < info->num_components && LIBJPEG_TURBO_VERSION_NUMBER < 2001000; i++)
        if (info->comp_info[i].v_samp_factor * 2 == info->max_v_samp_factor &&
            info->comp_info[i].h_samp_factor == info->max_h_samp_factor)
            return false;
    return true;
}

static bool read_header(Jpeg *jpeg, const uint8_t *data, size_t size, double max_pixels,
                        int later_segments)
{
    struct jpeg_decompress_struct *info = &jpeg->info;
    if (setjmp(jpeg->escape))
        return false;
    jpeg_create_decompress(info);
    jpeg_mem_src(info, data, size);
    jpeg_read_header(info, TRUE);
    /* A file with several scans is read to its end whatever the crop; one with a single scan is
       not, so nothing that could be faulty may follow that scan. */
    return info->data_precision == 8 && (info->num_components == 1 || info->num_components == 3) &&
           (double)info->image_width * info->image_height <= max_pixels &&
           upsamples_as_pillow(info) && (later_segments == 0 || jpeg_has_multiple_scans(info));
}

Status jpeg_open(Jpeg *jpeg, const uint8_t *data, size_t size, double max_pixels)
{
    int later_segments = starts_like_jpeg(data, size) ? segments_after_first_scan(data, size) : -1;
    if (later_segments < 0)
        return DECLINED;
    memset(&jpeg->info, 0, sizeof jpeg->info);
    jpeg->info.err = catch_errors(jpeg);
    jpeg->data = data;
    jpeg->size = size;
    if (read_header(jpeg, data, size, max_pixels, later_segments))
        return DONE;
    jpeg_close(jpeg);
    return DECLINED;
}

/* Releases agree on the upsampling of 4:4:4, 4:2:2 and 4:2:0. */
static bool has_usual_sampling(const struct jpeg_decompress_struct *info)
{
    for (int i = 0; i < info->num_components; i++) {
        int across = info->comp_info[i].h_samp_factor, down = info->comp_info[i].v_samp_factor;
        if (across > (i ? 1 : 2) || down > across)
            return false;
    }
    return true;
}

bool jpeg_is_predictable(Jpeg *jpeg)
{
    struct jpeg_decompress_struct *info = &jpeg->info;
    if (setjmp(jpeg->escape))
        return false;
    /* A later scan may be faulty or missing, and Pillow fails on large arithmetic-coded files. */
    if (!has_one_huffman_scan(info) || !has_usual_sampling(info))
        return false;
    info->out_color_space = JCS_EXT_RGBX;
    return jpeg_start_decompress(info); /* which checks the tables */
}

bool jpeg_decode_progressive(Jpeg *jpeg, uint8_t *out, size_t size)
{
    struct jpeg_decompress_struct *info = &jpeg->info;
    if (setjmp(jpeg->escape))
        return false;
    const size_t stride = (size_t)info->image_width * (info->num_components == 1 ? 1 : PIXEL_BYTES);
    if (!info->progressive_mode || info->arith_code || !has_usual_sampling(info) ||
        size != stride * info->image_height)
        return false;
    info->out_color_space = info->num_components == 1 ? JCS_GRAYSCALE : JCS_EXT_RGBX;
    if (!jpeg_start_decompress(info) || jpeg->errors.num_warnings) /* which reads every scan */
        return false;
    /* Releases differ in how they smooth over bits that no scan has given. */
    for (int i = 0; i < info->num_components * DCTSIZE2; i++)
        if (info->coef_bits[i / DCTSIZE2][i % DCTSIZE2])
            return false;
    while (info->output_scanline < info->output_height)
        if (!jpeg_read_scanlines(info, &(JSAMPROW){out + info->output_scanline * stride}, 1))
            return false;
    return true;
}

/* Of the rows before `y`, libjpeg decodes as little as it safely can. */
static bool skip_rows(j_decompress_ptr info, int y, JSAMPROW spare_row)
{
    /* In libjpeg-turbo 1.5, skipping shifts the rows of a file with several scans. */
    if (y && !jpeg_has_multiple_scans(info))
        jpeg_skip_scanlines(info, (JDIMENSION)y);
    while (info->output_scanline < (JDIMENSION)y && jpeg_read_scanlines(info, &spare_row, 1))
        continue;
    return info->output_scanline == (JDIMENSION)y;
}

static Status decode_in_libjpeg(j_decompress_ptr info, Rect part, bool hooks, Scratch *scratch,
                                Image *image)
{
    /* The smoothing of an unfinished progressive file reaches further than the margin. And
       libjpeg-turbo 2 gets the width of very coarse chroma wrong in a reduced, cropped decode. */
    int full_width = (int)info->output_width;
    int coarsest = max_int(info->max_h_samp_factor, info->max_v_samp_factor);
    bool needs_whole_rows = info->progressive_mode || (info->scale_denom > 1 && coarsest > 2);
    int margin = needs_whole_rows ? full_width : info->max_h_samp_factor > 1 ? CHROMA_MARGIN : 0;
    JDIMENSION left = (JDIMENSION)max_int(part.x - margin, 0);
    JDIMENSION width = (JDIMENSION)min_int(part.x + part.width + margin, full_width) - left;
    jpeg_crop_scanline(info, &left, &width);
    if (hooks)
        huffman_hook(info, left, width, scratch);

    Image decoded = scratch_image(scratch, SLOT_IMAGE_A, (int)width, part.height);
    if (!decoded.pixels)
        return NO_MEMORY;
    if (!skip_rows(info, part.y, decoded.pixels))
        return DECLINED;
    for (int y = 0, got; y < part.height; y += got) {
        JSAMPROW rows[ROWS_AT_ONCE];
        int count = min_int(ROWS_AT_ONCE, part.height - y);
        for (int i = 0; i < count; i++)
            rows[i] = row_of(&decoded, y + i);
        if (!(got = (int)jpeg_read_scanlines(info, rows, (JDIMENSION)count)))
            return DECLINED;
    }
    *image = part_of(&decoded, (Rect){part.x - (int)left, 0, part.width, part.height});
    return DONE;
}

/* With as much of the kernel's own code as `simd` and the file allow, or with none if it is NULL.
 */
static Status decode_part(Jpeg *jpeg, Rect part, int divisor, Scratch *scratch, const Simd *simd,
                          Image *image)
{
    j_decompress_ptr info = &jpeg->info;
    if (setjmp(jpeg->escape))
        return DECLINED;
    if (info->client_data) { /* an earlier attempt has given up */
        info->client_data = NULL;
        jpeg_abort_decompress(info);
        jpeg_mem_src(info, jpeg->data, (unsigned long)jpeg->size);
        jpeg_read_header(info, TRUE);
    }
    info->out_color_space = JCS_EXT_RGBX;
    info->scale_denom = (unsigned)divisor;
    jpeg_start_decompress(info);
    if (part.x + part.width > (int)info->output_width ||
        part.y + part.height > (int)info->output_height)
        return DECLINED;
    if (simd && simd->jpeg && is_common_baseline(info))
        return baseline_decode(info, part, scratch, simd->jpeg, image);
    return decode_in_libjpeg(info, part, simd, scratch, image);
}

/* Noise that fades from left to right, so that its blocks range from full to empty. */
static size_t write_trial_file(uint8_t *file, unsigned long size)
{
    struct jpeg_compress_struct info = {0};
    Jpeg handler;
    info.err = catch_errors(&handler);
    if (setjmp(handler.escape))
        return 0;
    jpeg_create_compress(&info);
    jpeg_mem_dest(&info, &file, &size);
    info.image_width = info.image_height = TRIAL_SIDE;
    info.input_components = 3;
    info.in_color_space = JCS_RGB;
    jpeg_set_defaults(&info);
    jpeg_set_quality(&info, 90, TRUE);
    info.restart_interval = 5;
    jpeg_start_compress(&info, TRUE);
    JSAMPLE levels[3 * TRIAL_SIDE], *row = levels;
    for (uint32_t noise = 1; info.next_scanline < TRIAL_SIDE; jpeg_write_scanlines(&info, &row, 1))
        for (int i = 0; i < 3 * TRIAL_SIDE; i++)
            levels[i] = (JSAMPLE)((noise = noise * 69069 + 1) >> (24 + i / 24));
    jpeg_finish_compress(&info);
    jpeg_destroy_compress(&info);
    return size;
}

static bool agrees;

static void hold_trial(void)
{
    enum { SIDE = 30 };
    uint8_t file[3 * TRIAL_SIDE * TRIAL_SIDE], expected[SIDE][SIDE][3];
    const size_t size = write_trial_file(file, sizeof file);
    const Simd *const simds[] = {NULL, simd_scalar(), simd_avx2()};
    Scratch *scratch = scratch_of_thread();
    for (int i = 0; i < 2 + !!simds[2]; i++) {
        Jpeg jpeg;
        Image image;
        if (!scratch || jpeg_open(&jpeg, file, size, TRIAL_SIDE * TRIAL_SIDE) != DONE)
            return;
        Status status = decode_part(&jpeg, (Rect){1, 33, SIDE, SIDE}, 1, scratch, simds[i], &image);
        jpeg_close(&jpeg);
        if (status != DONE)
            return;
        for (int y = 0; y < SIDE; y++) {
            for (int x = 0; x < SIDE; x++) {
                const uint8_t *levels = row_of(&image, y) + x * PIXEL_BYTES;
                if (i == 0)
                    memcpy(expected[y][x], levels, 3);
                else if (memcmp(expected[y][x], levels, 3))
                    return;
            }
        }
    }
    agrees = true;
}

bool jpeg_own_decoder_agrees(void)
{
    static Once once = ONCE_INIT;
    run_once(&once, hold_trial);
    return agrees;
}

Status jpeg_decode(Jpeg *jpeg, Rect part, int divisor, Scratch *scratch, const Simd *simd,
                   Image *image)
{
    Status status =
        decode_part(jpeg, part, divisor, scratch, jpeg_own_decoder_agrees() ? simd : NULL, image);
    bool gave_up = status == DECLINED && jpeg->info.client_data;
    return gave_up ? decode_part(jpeg, part, divisor, scratch, NULL, image) : status;
}

void jpeg_close(Jpeg *jpeg) { jpeg_destroy_decompress(&jpeg->info); }
