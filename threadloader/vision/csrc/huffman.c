#include "huffman.h"

#include <string.h>

#define INDEX_BITS 10
#define ENTRIES (1 << INDEX_BITS)
#define LONGEST_CODE 16
#define LAST 63 /* of a block's coefficients */
/* The end of the data is checked between units, and one can take 10 * 64 * 31 bits. */
#define OVERRUN_BYTES 4096

/* One symbol with its value bits, and perhaps before it a short one that is decoded already. */
typedef struct {
    uint8_t bits;    /* that both take; 0 for a code longer than the index */
    uint8_t advance; /* through the block, by both; past its end for the symbol that ends it */
    int8_t early_value;
    uint8_t early_run : 4, size : 4; /* zeros before the early value; bits of the last value */
} Entry;

typedef struct {
    Entry single[ENTRIES], pair[ENTRIES];
    /* By length: the first code that is too large for it, and where a code's symbol lies. */
    int32_t limit[LONGEST_CODE + 1], offset[LONGEST_CODE + 1];
    const uint8_t *symbols;
} Table;

typedef struct {
    uint64_t bits; /* the next ones, from the top */
    unsigned count;
    const uint8_t *next;
} Reader;

typedef struct {
    Table dc[NUM_HUFF_TBLS], ac[NUM_HUFF_TBLS];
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

static Entry entry_of(int symbol, int length)
{
    int run = symbol >> 4, size = symbol & 15;
    bool ends_block = !size && run != 15;
    return (Entry){.bits = length + size, .advance = ends_block ? LAST + 1 : run + 1, .size = size};
}

/* The signed value in the low `size` bits. */
INLINE int value_of(uint64_t bits, unsigned size)
{
    int mask = (1 << size) - 1, raw = (int)(bits & (unsigned)mask);
    return raw - (mask & -(2 * raw <= mask));
}

/* libjpeg has checked that the codes fit their lengths. */
static void fill_singles(Table *table, const JHUFF_TBL *source)
{
    int code = 0, symbol = 0;
    Entry *next = table->single;
    for (int length = 1; length <= LONGEST_CODE; length++, code *= 2) {
        table->offset[length] = symbol - code;
        for (int i = 0; i < source->bits[length]; i++, code++) {
            Entry entry = entry_of(source->huffval[symbol++], length);
            for (int copies = ENTRIES >> length; copies--;)
                *next++ = entry;
        }
        table->limit[length] = code;
    }
    memset(next, 0, (size_t)(table->single + ENTRIES - next) * sizeof *next);
    table->symbols = source->huffval;
}

static void fill_pairs(Table *table)
{
    for (unsigned index = 0; index < ENTRIES; index++) {
        const Entry early = table->pair[index] = table->single[index];
        if (!early.bits || early.bits >= INDEX_BITS || early.advance > LAST || early.size > 7)
            continue;
        Entry both = table->single[(index << early.bits) % ENTRIES];
        if (!both.bits || early.bits + both.bits - both.size > INDEX_BITS)
            continue;
        both.bits += early.bits;
        both.advance += early.advance;
        both.early_run = early.advance - 1;
        both.early_value = (int8_t)value_of(index >> (INDEX_BITS - early.bits), early.size);
        table->pair[index] = both;
    }
}

static void give_up(j_decompress_ptr info) { info->err->error_exit((j_common_ptr)info); }

static Entry long_code(j_decompress_ptr info, const Table *table, uint64_t bits)
{
    for (int length = INDEX_BITS + 1; length <= LONGEST_CODE; length++) {
        int code = (int)(bits >> (64 - length));
        if (code < table->limit[length])
            return entry_of(table->symbols[code + table->offset[length]], length);
    }
    give_up(info);
    UNREACHABLE();
}

/* Leaves at least 56 bits, so that after any one step there are enough for the next index. */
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

/* Moves past `entry` and returns its last value. */
INLINE int take(Reader *reader, Entry entry)
{
    int value = value_of(reader->bits >> (64 - entry.bits), entry.size);
    reader->bits <<= entry.bits;
    reader->count -= entry.bits;
    return value;
}

/* Unless it `stores`, the compiler leaves only the counting. */
INLINE void read_ac(j_decompress_ptr info, Reader *reader, const Table *table, JCOEF *block,
                    bool stores)
{
    for (unsigned at = 0; at < LAST;) {
        size_t index = reader->bits >> (64 - INDEX_BITS);
        Entry entry = table->pair[index];
        refill(reader);
        if (UNLIKELY(at + entry.early_run >= LAST - 1)) /* the next block may follow */
            entry = table->single[index];
        if (UNLIKELY(!entry.bits))
            entry = long_code(info, table, reader->bits);
        int value = take(reader, entry);
        if (stores) {
            /* A symbol without a value writes 0 where there is 0 already. */
            block[PLACE[at + entry.early_run + 1]] = entry.early_value;
            block[PLACE[min_int((int)at + entry.advance, LAST)]] = (JCOEF)value;
        }
        at += entry.advance;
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

/* libjpeg has zeroed `blocks`. It passes none for the rows that it skips. */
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
    for (int i = 0; i < info->blocks_in_MCU; i++) {
        int member = info->MCU_membership[i];
        const jpeg_component_info *component = info->cur_comp_info[member];
        const Table *dc = &decoder->dc[component->dc_tbl_no];
        const Table *ac = &decoder->ac[component->ac_tbl_no];
        Entry entry = dc->single[reader.bits >> (64 - INDEX_BITS)];
        refill(&reader);
        entry = entry.bits ? entry : long_code(info, dc, reader.bits);
        decoder->last_dc[member] += (unsigned)take(&reader, entry);
        if (wanted) {
            blocks[i][0][0] = (JCOEF)decoder->last_dc[member];
            read_ac(info, &reader, ac, blocks[i][0], true);
        } else {
            read_ac(info, &reader, ac, NULL, false);
        }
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

void huffman_take_over(j_decompress_ptr info, JDIMENSION left, JDIMENSION width, Scratch *scratch)
{
#if LIBJPEG_TURBO_VERSION_NUMBER / 1000000 == 2 || LIBJPEG_TURBO_VERSION_NUMBER / 1000000 == 3
    bool is_known_release = true; /* EntropyMethods holds for it */
#else
    bool is_known_release = false;
#endif
    if (!is_known_release || info->progressive_mode || info->arith_code ||
        jpeg_has_multiple_scans(info))
        return;
    size_t size = info->src->bytes_in_buffer, room = sizeof(Decoder) + size + OVERRUN_BYTES;
    Decoder *decoder = scratch_reserve(scratch, SLOT_HUFFMAN, room);
    if (!decoder)
        return;
    bool has_dc[NUM_HUFF_TBLS] = {0}, has_ac[NUM_HUFF_TBLS] = {0};
    for (int i = 0; i < info->comps_in_scan; i++) {
        int dc = info->cur_comp_info[i]->dc_tbl_no, ac = info->cur_comp_info[i]->ac_tbl_no;
        if (!has_dc[dc])
            fill_singles(&decoder->dc[dc], info->dc_huff_tbl_ptrs[dc]);
        if (!has_ac[ac]) {
            fill_singles(&decoder->ac[ac], info->ac_huff_tbl_ptrs[ac]);
            fill_pairs(&decoder->ac[ac]);
        }
        has_dc[dc] = has_ac[ac] = true;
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
    EntropyMethods *methods = (EntropyMethods *)info->entropy;
    methods->decode_mcu = read_unit_anywhere;
#ifdef X86_64
    if (cpu_has_bmi2())
        methods->decode_mcu = read_unit_bmi2;
#endif
}
