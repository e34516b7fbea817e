#include "header.h"

#include <math.h>

#include "jpeg.h"

typedef struct {
    const uint8_t *data;
    size_t size;
} Segment;

#define STARTS_WITH(segment, text)                                                                 \
    ((segment).size >= sizeof text - 1 && memcmp((segment).data, text, sizeof text - 1) == 0)

/* Pillow fails on a resource that ends just before its name. */
static bool resources_are_whole(Segment photoshop)
{
    const uint8_t *data = photoshop.data;
    for (uint64_t at = 14; at + 4 <= photoshop.size && memcmp(data + at, "8BIM", 4) == 0;) {
        if (at + 7 > photoshop.size)
            return false;
        at += 7 + (uint64_t)data[at + 6];
        at += at & 1;
        if (at + 4 > photoshop.size)
            return false;
        const uint8_t *size = data + at;
        at += 4 + ((uint64_t)size[0] << 24 | (uint64_t)(size[1] << 16 | size[2] << 8 | size[3]));
        at += at & 1;
    }
    return true;
}

static bool pillow_accepts(int marker, Segment segment)
{
    switch (marker) {
    case 0xE0:
        return !STARTS_WITH(segment, "JFIF") || segment.size >= 12;
    case 0xE2: /* an MPF segment may make it an MPO file */
        return !STARTS_WITH(segment, "MPF\0") &&
               (!STARTS_WITH(segment, "ICC_PROFILE\0") || segment.size >= 14);
    case 0xED:
        return !STARTS_WITH(segment, "Photoshop 3.0\0") || resources_are_whole(segment);
    case 0xEE:
        return !STARTS_WITH(segment, "Adobe") || segment.size >= 12;
    case 0xC0: /* libjpeg checks these: frames, tables, the restart interval and the scan */
    case 0xC1:
    case 0xC4:
    case 0xDA:
    case 0xDD:
    case 0xFE:
        return true;
    case 0xDB: /* an old libjpeg takes a short table */
        for (size_t at = 0; at != segment.size; at += segment.data[at] >> 4 ? 129 : 65)
            if (at > segment.size)
                return false;
        return true;
    default:
        return marker >> 4 == 0xE;
    }
}

Header plain_header(const uint8_t *data, size_t size)
{
    Header header = {.length = 2}, none = {0};
    bool has_dpi = false, has_exif = false;
    if (!starts_like_jpeg(data, size))
        return none;
    for (int marker = 0; marker != 0xDA;) {
        const uint8_t *at = data + header.length;
        size_t left = size - header.length, length = left >= 4 ? (size_t)(at[2] << 8 | at[3]) : 0;
        if (length < 2 || length > left - 2 || at[0] != 0xFF)
            return none;
        Segment segment = {at + 4, length - 2};
        if (!pillow_accepts(marker = at[1], segment))
            return none;
        has_dpi |= marker == 0xE0 && STARTS_WITH(segment, "JFIF") && segment.data[7] == 1;
        has_exif |= marker == 0xE1 && STARTS_WITH(segment, "Exif");
        header.has_tags |= marker == 0xE1;
        header.length += 2 + length;
    }
    Jpeg jpeg; /* Without a resolution, Pillow looks for one in the EXIF, which may be damaged. */
    if ((has_exif && !has_dpi) || jpeg_open(&jpeg, data, size, INFINITY) != DONE)
        return none;
    header.width = (int)jpeg.info.image_width;
    header.height = (int)jpeg.info.image_height;
    header.channels = jpeg.info.num_components;
    bool is_predictable = jpeg_is_predictable(&jpeg);
    jpeg_close(&jpeg);
    return is_predictable ? header : none;
}
