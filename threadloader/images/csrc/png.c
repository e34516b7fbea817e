#include "png.h"

#ifdef X86_64
#include <emmintrin.h>
#endif

#define CHUNK_HEAD 8 /* a length and a name */
#define CHECKSUM 4

enum { NONE, SUB, UP, AVERAGE, PAETH };

size_t png_join_chunks(const uint8_t *file, size_t size, size_t start, uint8_t *out, size_t *end)
{
    size_t joined = 0;
    *end = start;
    for (size_t at = start; at <= size && size - at >= CHUNK_HEAD + CHECKSUM; at = *end + CHECKSUM) {
        const uint8_t *head = file + at;
        size_t length = (size_t)head[0] << 24 | (size_t)(head[1] << 16 | head[2] << 8 | head[3]);
        if (memcmp(head + 4, "IDAT", 4) || length > size - at - CHUNK_HEAD - CHECKSUM)
            break;
        memcpy(out + joined, head + CHUNK_HEAD, length);
        joined += length;
        *end = at + CHUNK_HEAD + length;
    }
    return joined;
}

static const uint8_t *line_at(const Scanlines *lines, int y)
{
    return lines->data + y * ((size_t)lines->width * lines->channels + 1);
}

int png_first_row(const Scanlines *lines, int y)
{
    while (y && *line_at(lines, y) > SUB)
        y--;
    return y;
}

/* Paeth's predictor, arranged so that few steps wait for `left`. */
INLINE int paeth(int left, int above, int corner)
{
    int pivot = 3 * corner - above - left, low = min_int(left, above), high = max_int(left, above);
    int unless_high = high <= pivot ? low : corner;
    return pivot <= low ? high : unless_high;
}

INLINE void unfilter_bytes(uint8_t *row, const uint8_t *in, const uint8_t *above, int count,
                           const int filter, const int channels)
{
    int left[4] = {0}, corner[4] = {0};
    for (int x = 0; x < count; x++, row += channels, in += channels, above += channels) {
        for (int i = 0; i < channels; i++) {
            int guess = filter == SUB       ? left[i]
                        : filter == AVERAGE ? (left[i] + above[i]) >> 1
                                            : paeth(left[i], above[i], corner[i]);
            corner[i] = above[i];
            left[i] = row[i] = (uint8_t)(in[i] + guess);
        }
    }
}

#ifdef X86_64 /* which always has SSE2 */

INLINE __m128i lanes_of(const uint8_t *pixel)
{
    return _mm_unpacklo_epi8(_mm_cvtsi32_si128((int)pixel_at(pixel, 0)), _mm_setzero_si128());
}

INLINE __m128i choose(__m128i mask, __m128i if_set, __m128i otherwise)
{
    return _mm_or_si128(_mm_and_si128(mask, if_set), _mm_andnot_si128(mask, otherwise));
}

/* The same, with a pixel's channels side by side. */
INLINE void unfilter_pixels(uint8_t *row, const uint8_t *in, const uint8_t *above, int count,
                            const int filter, int channels)
{
    __m128i left = _mm_setzero_si128(), corner = left;
    uint8_t last[4] = {0}; /* a copy, since nothing may follow the last pixel */
    memcpy(last, in + (size_t)(count - 1) * channels, (size_t)channels);
    for (; count--; row += channels, in += channels, above += channels) {
        __m128i up = lanes_of(above), guess = left;
        if (filter == AVERAGE) {
            guess = _mm_srli_epi16(_mm_add_epi16(left, up), 1);
        } else if (filter == PAETH) {
            __m128i known = _mm_sub_epi16(_mm_mullo_epi16(corner, _mm_set1_epi16(3)), up);
            __m128i pivot = _mm_sub_epi16(known, left);
            __m128i low = _mm_min_epi16(left, up), high = _mm_max_epi16(left, up);
            guess = choose(_mm_cmpgt_epi16(high, pivot), corner, low);
            guess = choose(_mm_cmpgt_epi16(pivot, low), guess, high);
        }
        corner = up;
        left = _mm_add_epi8(lanes_of(count ? in : last), guess);
        put_pixel(row, 0, (Pixel)_mm_cvtsi128_si32(_mm_packus_epi16(left, left)));
    }
}

#else

INLINE void unfilter_pixels(uint8_t *row, const uint8_t *in, const uint8_t *above, int count,
                            const int filter, int channels)
{
    if (channels == 3)
        unfilter_bytes(row, in, above, count, filter, 3);
    else
        unfilter_bytes(row, in, above, count, filter, 4);
}

#endif

INLINE void unfilter(uint8_t *row, const uint8_t *in, const uint8_t *above, int count,
                     const int filter, int channels)
{
    if (channels == 1)
        unfilter_bytes(row, in, above, count, filter, 1);
    else
        unfilter_pixels(row, in, above, count, filter, channels);
}

static void add_rows(uint8_t *restrict row, const uint8_t *in, const uint8_t *above, size_t size)
{
    for (size_t i = 0; i < size; i++)
        row[i] = (uint8_t)(in[i] + above[i]);
}

bool png_unfilter(uint8_t *row, const uint8_t *above, const Scanlines *lines, int y, int width)
{
    const uint8_t *line = line_at(lines, y), *in = line + 1;
    const int channels = lines->channels;
    if (*line == NONE)
        memcpy(row, in, (size_t)width * channels);
    else if (*line == UP)
        add_rows(row, in, above, (size_t)width * channels);
    else if (*line == SUB)
        unfilter(row, in, above, width, SUB, channels);
    else if (*line == AVERAGE)
        unfilter(row, in, above, width, AVERAGE, channels);
    else if (*line == PAETH)
        unfilter(row, in, above, width, PAETH, channels);
    return *line <= PAETH;
}
