/* Decodes a part of a JPEG file. Whatever is unusual is declined, never guessed at. */
#ifndef THREADLOADER_JPEG_H
#define THREADLOADER_JPEG_H

#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include "scratch.h"
#include "simd.h"

typedef struct {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    const uint8_t *data;
    size_t size;
} Jpeg;

static inline bool starts_like_jpeg(const uint8_t *data, size_t size)
{
    return size > 3 && memcmp(data, "\xFF\xD8\xFF", 3) == 0;
}

/* Checks that the file is whole and reads its header. After DONE, call jpeg_close. */
Status jpeg_open(Jpeg *jpeg, const uint8_t *data, size_t size, double max_pixels);

/* Whether decoding cannot fail from here on, and gives the same pixels under every release of
   libjpeg-turbo. Nothing but jpeg_close may follow. */
bool jpeg_is_predictable(Jpeg *jpeg);

/* Decodes a whole progressive file as grey or RGBX. False unless any release would give the same. */
bool jpeg_decode_progressive(Jpeg *jpeg, uint8_t *out, size_t size);

/* Whether the kernel's own decoding, and its hook into libjpeg, gave libjpeg's very pixels for a
   trial file. That is tried once, and if not, libjpeg decodes every file alone. */
bool jpeg_own_decoder_agrees(void);

/* Decodes `part` of the image at 1/divisor of its size, into SLOT_IMAGE_A. */
Status jpeg_decode(Jpeg *jpeg, Rect part, int divisor, Scratch *scratch, const Simd *simd,
                   Image *image);

void jpeg_close(Jpeg *jpeg);

#endif
