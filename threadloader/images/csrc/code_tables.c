#include "code_tables.h"

/* Runs the statement after it for each code of up to `longest` bits, in their order. */
#define FOR_EACH_CODE(source, longest)                                                             \
    for (int length = 1, number = 0; length <= (longest); length++)                                \
        for (int end = number + (source)->bits[length], symbol;                                    \
             number < end && (symbol = (source)->huffval[number], true); number++)

void fill_codes(Codes *codes, const JHUFF_TBL *source)
{
    for (int length = 1, code = 0, number = 0; length <= LONGEST_CODE; length++, code *= 2) {
        codes->offset[length] = number - code;
        number += source->bits[length];
        codes->limit[length] = code += source->bits[length];
    }
    codes->symbols = source->huffval;
    Code *next = codes->short_codes;
    memset(next, 0, sizeof codes->short_codes);
    FOR_EACH_CODE(source, CODE_BITS)
        for (int copies = 1 << (CODE_BITS - length); copies--;)
            *next++ = (Code){(uint8_t)length, (uint8_t)symbol};
}

/* Gives each index that begins with the bits of `early` the symbol that follows them, if the
   index has its code and the first bit of its value, which is the sign. */
static void fill_last(Pair *pairs, Pair early, unsigned early_code, const JHUFF_TBL *source)
{
    const int width = PAIR_BITS - early.bits;
    unsigned at = early_code << width;
    FOR_EACH_CODE(source, width) {
        unsigned size = symbol & 15, count = 1u << (width - length), end = at + count;
        if (size ? count > 1 && PAIR_BITS + size <= LONGEST_STEP : true) {
            Pair pair = early;
            pair.bits += length + size;
            pair.spare_bits = 64 - pair.bits;
            pair.advance += advance_of(symbol);
            pair.bias = (uint16_t)-(at >> (width - length) << size);
            Pair negative = pair;
            negative.bias += 1 - (1 << size);
            for (; at < end; at++)
                memcpy(&pairs[at], at & count / 2 ? &pair : &negative, sizeof pair);
        }
        at = end;
    }
}

static void fill_pairs(Pair *pairs, const JHUFF_TBL *source)
{
    for (int i = 0; i < 1 << PAIR_BITS; i++)
        pairs[i] = (Pair){.advance = NO_STEP};
    fill_last(pairs, (Pair){.early_advance = 1}, 0, source);
    unsigned at = 0;
    FOR_EACH_CODE(source, PAIR_BITS) {
        int size = symbol & 15, width = PAIR_BITS - length - size;
        Pair early = {.bits = (uint8_t)(length + size), .advance = (uint8_t)advance_of(symbol)};
        early.early_advance = early.advance;
        for (int i = 0; width > 0 && early.advance != ENDS_BLOCK && i < 1 << size; i++) {
            early.early_value = (int16_t)value_of(i, size);
            fill_last(pairs, early, (at >> width) + i, source);
        }
        at += 1u << (PAIR_BITS - length);
    }
}

/* A skip is one symbol, and then the skip for the narrower index that is left. Those for each
   width lie in `narrower` from 1 << width on. */
static void fill_skips(Skip *restrict skips, int width, const Skip *restrict narrower,
                       const JHUFF_TBL *source)
{
    const Skip *end_of_skips = skips + (1 << width), none = {0, width == SKIP_BITS ? NO_STEP : 0};
    FOR_EACH_CODE(source, width) {
        const Skip own = {(uint8_t)(length + (symbol & 15)), (uint8_t)advance_of(symbol)};
        const int count = 1 << (width - length);
        if (own.bits < width && own.advance != ENDS_BLOCK) {
            const int rest = 1 << (width - own.bits);
            for (int i = 0; i < rest; i++) {
                const Skip more = narrower[rest + i];
                uint8_t fits = (uint8_t)(more.advance % ENDS_BLOCK + own.advance) <= LAST ? 255 : 0;
                skips[i].bits = own.bits + (more.bits & fits);
                skips[i].advance = own.advance + (more.advance & fits);
            }
            for (int done = rest; done < count; done *= 2)
                memcpy(skips + done, skips, done * sizeof *skips);
        } else {
            const Skip each = SKIP_BITS + (symbol & 15) <= LONGEST_STEP ? own : none;
            for (int i = 0; i < count; i++)
                memcpy(&skips[i], &each, sizeof each);
        }
        skips += count;
    }
    while (skips < end_of_skips)
        *skips++ = none;
}

void fill_ac_table(AcTable *table, const JHUFF_TBL *source)
{
    fill_codes(&table->codes, source);
    fill_pairs(table->pairs, source);
    Skip narrower[1 << SKIP_BITS];
    for (int width = 1; width <= SKIP_BITS; width++)
        fill_skips(width < SKIP_BITS ? narrower + (1 << width) : table->skips, width, narrower,
                   source);
}
