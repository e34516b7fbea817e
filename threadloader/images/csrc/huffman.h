/* Unpacks the coefficients of a baseline JPEG in place of libjpeg, which spends most of its time on
   that. This takes several symbols a step, and only counts those that lie outside the crop. */
#ifndef THREADLOADER_HUFFMAN_H
#define THREADLOADER_HUFFMAN_H

#include <stdio.h>

#include <jpeglib.h>

#include "scratch.h"

/* Reads the next unit (MCU) into `blocks`, which hold zeros, or past it if they are NULL.

   Damaged data ends in the error handler, with info->client_data not NULL. Decode the file again
   without this then: how libjpeg recovers is what Pillow shows. */
typedef boolean (*UnitReader)(j_decompress_ptr info, JBLOCKROW *blocks);

bool has_one_huffman_scan(j_decompress_ptr info);

/* For such a file. Call after jpeg_start_decompress, with the columns of pixels whose units are
   wanted. Returns NULL without memory. */
UnitReader huffman_start(j_decompress_ptr info, JDIMENSION left, JDIMENSION width,
                         Scratch *scratch);

/* Has libjpeg call a UnitReader in place of its own, if the file and libjpeg's release allow it. */
void huffman_hook(j_decompress_ptr info, JDIMENSION left, JDIMENSION width, Scratch *scratch);

#endif
