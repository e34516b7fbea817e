/* One sample from its source to its place in the batch. Nothing from here on touches Python. */
#ifndef THREADLOADER_SAMPLE_H
#define THREADLOADER_SAMPLE_H

#include "geometry.h"
#include "png.h"
#include "simd.h"

typedef struct {
    bool is_jpeg;
    Scanlines lines;     /* of a PNG, if it has data */
    const uint8_t *data; /* a file's bytes, or the first pixel */
    size_t size;         /* of a file's bytes */
    int width, height;   /* of pixels */
    ptrdiff_t strides[3]; /* of pixels, in bytes: row, column, channel */
    bool is_padded;       /* each pixel has its spare byte, so they can be read where they lie */
    Program program;
} Source;

typedef struct {
    int width, height; /* that the program must arrive at */
    double max_pixels;
    bool reduced_decode;
    const Simd *simd;
} Recipe;

/* Seconds, added to by every sample. */
typedef struct {
    double read, decode, transform;
} Timing;

/* What a thread's calls report while they run. It is mirrored by Progress in kernel.py. */
typedef struct {
    double current; /* the file being read, for whoever reports a hang */
    Timing timing;
    double opcodes; /* a bit for each that has run */
} Progress;

Status make_sample(const Output *output, const Source *source, const Recipe *recipe, Timing *timing);

#endif
