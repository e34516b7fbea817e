/* One pass of a resize, with Pillow's filters and rounding. */
#ifndef THREADLOADER_RESAMPLE_H
#define THREADLOADER_RESAMPLE_H

#include "geometry.h"
#include "scratch.h"
#include "simd.h"

/* The part of its input that a resize step reads to make the part `wanted` of its output. */
Rect resample_source(const Step *step, Rect wanted);

/* `from` holds resample_source(step, wanted), and `to` gets `wanted`. */
Status resample(const Image *to, const Image *from, const Step *step, Rect wanted, Scratch *scratch,
                const Simd *simd);

#endif
