/* Stands in for Pillow's JPEG header parser, on the files where its verdict is certain. */
#ifndef THREADLOADER_HEADER_H
#define THREADLOADER_HEADER_H

#include "image.h"

typedef struct {
    int width, height, channels;
    size_t length; /* up to the compressed data, where Pillow leaves its stream */
    bool has_tags; /* EXIF or XMP */
} Header;

/* All zeros, unless Pillow opens the file as a JPEG with no error or warning, and decoding it is
   sure to succeed with Pillow's pixels. */
Header plain_header(const uint8_t *data, size_t size);

#endif
