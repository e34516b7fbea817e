/* Applies steps, computing only the pixels that reach the result. */
#ifndef THREADLOADER_RENDER_H
#define THREADLOADER_RENDER_H

#include "geometry.h"
#include "scratch.h"
#include "simd.h"

/* needed[i] is the part of step i's input that reaches the result; needed[count] is the result. */
typedef struct {
    Rect needed[2 * MAX_OPS + 1];
} Regions;

void find_regions(Regions *regions, const Steps *steps);

/* `image` comes in as needed[0] of the source and leaves as the result. It may lie in SLOT_IMAGE_A;
   anywhere else it is only read. */
Status render(Image *image, const Steps *steps, const Regions *regions, Scratch *scratch,
              const Simd *simd);

#endif
