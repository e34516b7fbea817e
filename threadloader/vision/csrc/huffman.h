/* Unpacks the coefficients of a baseline JPEG in place of libjpeg, which spends most of its time on
   that. This takes two symbols a step, and only counts those that lie outside the crop. */
#ifndef THREADLOADER_HUFFMAN_H
#define THREADLOADER_HUFFMAN_H

#include <stdio.h>

#include <jpeglib.h>

#include "scratch.h"

/* Call after jpeg_start_decompress, with the columns that jpeg_crop_scanline has settled on.
   It leaves alone any file but one with a single Huffman scan.

   Damaged data ends in the error handler, with info->client_data not NULL. Decode the file again
   without this then: how libjpeg recovers is what Pillow shows. */
void huffman_take_over(j_decompress_ptr info, JDIMENSION left, JDIMENSION width, Scratch *scratch);

#endif
