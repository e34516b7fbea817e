/* Tables that take a Huffman decoder several symbols at a step. The next bits are the index. */
#ifndef THREADLOADER_CODE_TABLES_H
#define THREADLOADER_CODE_TABLES_H

#include <stdio.h>

#include <jpeglib.h>

#include "image.h"

#define CODE_BITS 10
#define PAIR_BITS 10
#define SKIP_BITS 12
#define LONGEST_CODE 16
#define LONGEST_STEP 22 /* in bits: two steps and an index fit in one refill */
#define LAST 63         /* of a block's coefficients */

/* A step's advance through the block is at most LAST, or one of these. */
#define NO_STEP 64     /* the tables do not cover these bits */
#define ENDS_BLOCK 128 /* added to the advance that comes before the symbol that ends the block */

typedef struct {
    uint8_t length, symbol;
} Code;

typedef struct {
    Code short_codes[1 << CODE_BITS]; /* of length 0 where the code is longer */
    /* By length: the first code that is too large for it, and where a code's symbol lies. */
    int32_t limit[LONGEST_CODE + 1], offset[LONGEST_CODE + 1];
    const uint8_t *symbols;
} Codes;

/* A step of one or two coefficients. An early one lies within the index, so its value is known. */
typedef struct {
    uint8_t bits, advance;
    uint8_t early_advance, spare_bits; /* 64 less `bits` */
    int16_t early_value;
    uint16_t bias; /* added to all the step's bits, gives the last value */
} Pair;

/* A step over as many coefficients as have their codes within the index. */
typedef struct {
    uint8_t bits, advance;
} Skip;

typedef struct {
    Pair pairs[1 << PAIR_BITS];
    Skip skips[1 << SKIP_BITS];
    Codes codes;
} AcTable;

/* The signed value in the low `size` bits. */
INLINE int value_of(uint64_t bits, unsigned size)
{
    int mask = (1 << size) - 1, raw = (int)(bits & (unsigned)mask);
    return raw - (mask & -(2 * raw <= mask));
}

INLINE unsigned advance_of(unsigned symbol)
{
    return symbol & 15 || symbol == 0xF0 ? (symbol >> 4) + 1 : ENDS_BLOCK;
}

/* libjpeg must have checked that the codes fit their lengths. */
void fill_codes(Codes *codes, const JHUFF_TBL *source);
void fill_ac_table(AcTable *table, const JHUFF_TBL *source);

#endif
