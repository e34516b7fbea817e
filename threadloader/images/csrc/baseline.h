/* Decodes the commonest JPEG files from their coefficients on, with libjpeg's very pixels. It is
   faster for working on a row of units at a time, and on less around the crop. */
#ifndef THREADLOADER_BASELINE_H
#define THREADLOADER_BASELINE_H

#include "huffman.h"
#include "simd.h"

/* Call after jpeg_start_decompress. Whether the file is baseline, in grey or in YCbCr of 4:4:4,
   4:2:2 or 4:2:0, and is wanted at its full size. */
bool is_common_baseline(j_decompress_ptr info);

/* Decodes `part` of such a file into SLOT_IMAGE_A. It gives up on damaged data as a UnitReader
 * does. */
Status baseline_decode(j_decompress_ptr info, Rect part, Scratch *scratch, const JpegLoops *loops,
                       Image *image);

#endif
