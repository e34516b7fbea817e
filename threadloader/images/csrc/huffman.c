#include "huffman.h"

#include "code_tables.h"

/* The end of the data is checked between units, and one can take 10 * 64 * 31 bits. */
#define OVERRUN_BYTES 4096

typedef struct {
    uint64_t bits;  /* the next ones, from the top */
    unsigned count; /* of those that `next` has moved past */
    const uint8_t *next;
} Reader;

/* One of the blocks of a unit. */
typedef struct {
    const Codes *dc;
    const AcTable *ac;
    unsigned *last_dc;
} Member;

typedef struct {
    AcTable ac[NUM_HUFF_TBLS];
    Codes dc[NUM_HUFF_TBLS];
    Member members[D_MAX_BLOCKS_IN_MCU];
    Reader reader;
    const uint8_t *packed, *packed_end; /* what is left of the file */
    size_t length;                      /* of `data` */
    unsigned last_dc[MAX_COMPS_IN_SCAN];
    unsigned until_restart, restarts;
    JDIMENSION column, first_column, end_column; /* in units */
    uint8_t data[];                              /* up to the next marker, unescaped */
} Decoder;

/* How libjpeg's private struct jpeg_entropy_decoder has begun since its version 6. */
typedef struct {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
} EntropyMethods;

/* From the zigzag order to rows. */
static const uint8_t PLACE[LAST + 1] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

static void give_up(j_decompress_ptr info) { info->err->error_exit((j_common_ptr)info); }

INLINE Code long_code(j_decompress_ptr info, const Codes *codes, uint64_t bits)
{
    for (int length = CODE_BITS + 1; length <= LONGEST_CODE; length++) {
        int code = (int)(bits >> (64 - length));
        if (code < codes->limit[length])
            return (Code){(uint8_t)length, codes->symbols[code + codes->offset[length]]};
    }
    give_up(info);
    UNREACHABLE();
}

/* Leaves at least 56 bits. An index is taken before this, so that it need not wait for the load. */
INLINE void refill(Reader *reader)
{
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if IS_LITTLE_ENDIAN
    word = swap_bytes(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
}

INLINE void drop(Reader *reader, unsigned count)
{
    reader->bits <<= count;
    reader->count -= count;
}

/* Reads one symbol, which it returns, and its value. */
INLINE unsigned read_symbol(j_decompress_ptr info, Reader *reader, const Codes *codes, int *value)
{
    Code code = codes->short_codes[reader->bits >> (64 - CODE_BITS)];
    refill(reader);
    if (UNLIKELY(!code.length))
        code = long_code(info, codes, reader->bits);
    unsigned size = code.symbol & 15, count = code.length + size;
    *value = value_of(reader->bits >> (64 - count), size);
    drop(reader, count);
    return code.symbol;
}

/* Takes a step from coefficient `*at`, unless it reaches the last or ends the block. Without a
   block to store into, it only counts. Returns where the step would lead. */
INLINE size_t step(Reader *reader, const AcTable *table, JCOEF *block, size_t *at,
                   const bool stores, const bool refills)
{
    const Pair *pair = &table->pairs[reader->bits >> (64 - PAIR_BITS)];
    const Skip *skip = &table->skips[reader->bits >> (64 - SKIP_BITS)];
    unsigned count = stores ? pair->bits : skip->bits;
    size_t end = *at + (stores ? pair->advance : skip->advance);
    if (refills)
        refill(reader);
    if (UNLIKELY(end >= LAST) && UNLIKELY(end - ENDS_BLOCK >= LAST))
        return end;
    /* A step without an early value, or a last one, writes 0 where there is 0 already. */
    if (stores)
        block[PLACE[*at + pair->early_advance]] = pair->early_value;
    if (stores && end < LAST)
        block[PLACE[end]] = (JCOEF)((reader->bits >> pair->spare_bits) + pair->bias);
    drop(reader, count);
    return *at = end;
}

INLINE void read_ac(j_decompress_ptr info, Reader *reader, const AcTable *table, JCOEF *block,
                    const bool stores)
{
    for (size_t at = 0; at < LAST;) {
        while (step(reader, table, block, &at, stores, true) < LAST &&
               step(reader, table, block, &at, stores, false) < LAST)
            continue;
        if (at >= LAST)
            return;
        /* A long code, or a full block, after which the step would run into the next. */
        int value;
        at += advance_of(read_symbol(info, reader, &table->codes, &value));
        if (stores && value)
            block[PLACE[at < LAST ? at : LAST]] = (JCOEF)value;
    }
}

static void start_segment(Decoder *decoder, unsigned restart_interval)
{
    const uint8_t *at = decoder->packed, *end = decoder->packed_end, *mark;
    uint8_t *out = decoder->data;
    while ((mark = memchr(at, 0xFF, (size_t)(end - at))) && end - mark >= 2) {
        size_t length = (size_t)(mark - at) + !mark[1]; /* FF 00 stands for FF */
        out = (uint8_t *)memcpy(out, at, length) + length;
        at = mark[1] ? mark : mark + 2;
        if (mark[1])
            break;
    }
    memset(out, 0, 2 * sizeof(uint64_t));
    memset(decoder->last_dc, 0, sizeof decoder->last_dc);
    decoder->packed = at;
    decoder->length = (size_t)(out - decoder->data);
    decoder->until_restart = restart_interval;
    decoder->reader = (Reader){.next = decoder->data};
    refill(&decoder->reader);
}

static void restart(j_decompress_ptr info, Decoder *decoder)
{
    const uint8_t marker[] = {0xFF, JPEG_RST0 + decoder->restarts++ % 8};
    if (decoder->packed_end - decoder->packed < 2 || memcmp(decoder->packed, marker, 2))
        give_up(info);
    decoder->packed += 2;
    start_segment(decoder, info->restart_interval);
}

INLINE boolean read_unit(j_decompress_ptr info, JBLOCKROW *blocks)
{
    Decoder *decoder = info->client_data;
    if (info->restart_interval) {
        if (!decoder->until_restart)
            restart(info, decoder);
        decoder->until_restart--;
    }
    JDIMENSION column = decoder->column;
    bool wanted = blocks && column >= decoder->first_column && column < decoder->end_column;
    decoder->column = column + 1 == info->MCUs_per_row ? 0 : column + 1;

    Reader reader = decoder->reader;
    const Member *member = decoder->members, *end = member + info->blocks_in_MCU;
    int change;
    for (; wanted && member < end; member++) {
        JCOEF *block = **blocks++;
        read_symbol(info, &reader, member->dc, &change);
        block[0] = (JCOEF)(*member->last_dc += (unsigned)change);
        read_ac(info, &reader, member->ac, block, true);
    }
    for (; member < end; member++) {
        read_symbol(info, &reader, member->dc, &change);
        *member->last_dc += (unsigned)change;
        read_ac(info, &reader, member->ac, NULL, false);
    }
    decoder->reader = reader;
    if ((size_t)(reader.next - decoder->data) * 8 - reader.count > decoder->length * 8)
        give_up(info);
    return TRUE;
}

static boolean read_unit_anywhere(j_decompress_ptr info, JBLOCKROW *blocks)
{
    return read_unit(info, blocks);
}

#ifdef X86_64
TARGET("bmi2") /* whose shifts save a tenth of the time */
static boolean read_unit_bmi2(j_decompress_ptr info, JBLOCKROW *blocks)
{
    return read_unit(info, blocks);
}
#endif

bool has_one_huffman_scan(j_decompress_ptr info)
{
    return !info->progressive_mode && !info->arith_code && !jpeg_has_multiple_scans(info);
}

UnitReader huffman_start(j_decompress_ptr info, JDIMENSION left, JDIMENSION width, Scratch *scratch)
{
    size_t size = info->src->bytes_in_buffer, room = sizeof(Decoder) + size + OVERRUN_BYTES;
    Decoder *decoder = scratch_reserve(scratch, SLOT_HUFFMAN, room);
    if (!decoder)
        return NULL;
    bool has_dc[NUM_HUFF_TBLS] = {0}, has_ac[NUM_HUFF_TBLS] = {0};
    for (int i = 0; i < info->blocks_in_MCU; i++) {
        int component = info->MCU_membership[i];
        int dc = info->cur_comp_info[component]->dc_tbl_no;
        int ac = info->cur_comp_info[component]->ac_tbl_no;
        if (!has_dc[dc])
            fill_codes(&decoder->dc[dc], info->dc_huff_tbl_ptrs[dc]);
        if (!has_ac[ac])
            fill_ac_table(&decoder->ac[ac], info->ac_huff_tbl_ptrs[ac]);
        has_dc[dc] = has_ac[ac] = true;
        decoder->members[i] =
            (Member){&decoder->dc[dc], &decoder->ac[ac], &decoder->last_dc[component]};
    }
    unsigned blocks_across = info->comps_in_scan > 1 ? (unsigned)info->max_h_samp_factor : 1;
    unsigned unit_width = blocks_across * DCTSIZE / info->scale_denom;
    decoder->first_column = left / unit_width;
    decoder->end_column = (left + width + unit_width - 1) / unit_width;
    decoder->column = decoder->restarts = 0;
    decoder->packed = info->src->next_input_byte;
    decoder->packed_end = decoder->packed + size;
    start_segment(decoder, info->restart_interval);

    info->client_data = decoder;
#ifdef X86_64
    if (cpu_has_bmi2())
        return read_unit_bmi2;
#endif
    return read_unit_anywhere;
}

void huffman_hook(j_decompress_ptr info, JDIMENSION left, JDIMENSION width, Scratch *scratch)
{
#if LIBJPEG_TURBO_VERSION_NUMBER / 1000000 == 2 || LIBJPEG_TURBO_VERSION_NUMBER / 1000000 == 3
    bool is_known_release = true; /* EntropyMethods holds for it */
#else
    bool is_known_release = false;
#endif
    UnitReader reader;
    if (is_known_release && has_one_huffman_scan(info) &&
        (reader = huffman_start(info, left, width, scratch)))
        ((EntropyMethods *)info->entropy)->decode_mcu = reader;
}
