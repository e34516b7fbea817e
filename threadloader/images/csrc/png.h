/* The parts of reading a PNG that come before and after inflating. */
#ifndef THREADLOADER_PNG_H
#define THREADLOADER_PNG_H

#include "image.h"

/* Inflated rows of 8-bit pixels. Each begins with the number of its filter. */
typedef struct {
    const uint8_t *data;
    int width, height, channels;
} Scanlines;

/* Copies the contents of the IDAT chunks from `start` on into `out`, which has room for `size`
   bytes, and returns their length. `*end` is where the last one's checksum begins. */
size_t png_join_chunks(const uint8_t *file, size_t size, size_t start, uint8_t *out, size_t *end);

/* Bytes that a row of this width needs for `png_unfilter`, which reads and writes past pixels. */
static inline size_t png_row_room(int width, int channels) { return (size_t)width * channels + 4; }

/* The nearest row up to `y` that does not depend on the one above it. */
int png_first_row(const Scanlines *lines, int y);

/* Makes the first `width` pixels of row `y`, from those above. False for an unknown filter. */
bool png_unfilter(uint8_t *row, const uint8_t *above, const Scanlines *lines, int y, int width);

#endif
