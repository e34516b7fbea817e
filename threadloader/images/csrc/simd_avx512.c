/* For processors that can permute bytes (VBMI) and sum their products (VNNI): Ice Lake, Zen 4 and
   later. Loops that would gain nothing from it are AVX2's. */
#include "simd.h"

#ifdef X86_64

#include <immintrin.h>

#include "effects.h"

#define AVX512 TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")
#define LANES 16
#define MOST_QUADS 4 /* of a horizontal pass, whose pixels stay in registers */
#define STRIP_ROWS 8 /* that share one load of the weights from the second cache */

/* The first `count` of 64, for any count. */
INLINE uint64_t first(ptrdiff_t count)
{
    return count >= 64 ? ~(uint64_t)0 : count > 0 ? ((uint64_t)1 << count) - 1 : 0;
}

AVX512 INLINE __m512i load(const uint8_t *row, int x, __mmask16 wanted)
{
    return _mm512_maskz_loadu_epi32(wanted, row + (ptrdiff_t)x * PIXEL_BYTES);
}

AVX512 INLINE void put(uint8_t *row, int x, __mmask16 wanted, __m512i pixels)
{
    _mm512_mask_storeu_epi32(row + (ptrdiff_t)x * PIXEL_BYTES, wanted, pixels);
}

AVX512 INLINE __m512i spread(const int8_t bytes[4])
{
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return _mm512_set1_epi32(word);
}

/* In each quarter, the levels of the pixel in that quarter of each of four sums. */
AVX512 INLINE __m512i to_levels(const __m512i sums[4])
{
    __m512i whole[4];
    for (int i = 0; i < 4; i++)
        whole[i] = _mm512_srai_epi32(sums[i], WEIGHT_BITS);
    return _mm512_packus_epi16(_mm512_packs_epi32(whole[0], whole[1]),
                               _mm512_packs_epi32(whole[2], whole[3]));
}

/* What the sum of the highest bytes starts from, so that the result is rounded. */
#define HALF (1 << (WEIGHT_BITS - 1 - 16))

/* Of the bytes of four rows, side by side. */
AVX512 INLINE void add_quad(__m512i sums[4], const uint8_t *const rows[4], const WeightQuad *quad,
                            int x, __mmask16 wanted, bool is_first)
{
    __m512i a = load(rows[0], x, wanted), b = load(rows[1], x, wanted);
    __m512i c = load(rows[2], x, wanted), d = load(rows[3], x, wanted);
    __m512i ab_front = _mm512_unpacklo_epi8(a, b), ab_back = _mm512_unpackhi_epi8(a, b);
    __m512i cd_front = _mm512_unpacklo_epi8(c, d), cd_back = _mm512_unpackhi_epi8(c, d);
    __m512i levels[4] = {
        _mm512_unpacklo_epi16(ab_front, cd_front), _mm512_unpackhi_epi16(ab_front, cd_front),
        _mm512_unpacklo_epi16(ab_back, cd_back), _mm512_unpackhi_epi16(ab_back, cd_back)};
    for (int i = 0; i < 4; i++) {
        __m512i sum = _mm512_set1_epi32(is_first ? HALF : 0);
        for (int digit = 0; digit < 3; digit++)
            sum = _mm512_dpbusd_epi32(digit ? _mm512_slli_epi32(sum, 8) : sum, levels[i],
                                      spread(quad->digits[digit]));
        sums[i] = is_first ? sum : _mm512_add_epi32(sums[i], sum);
    }
}

/* A tap past the last has no weight, and reads the last row again. */
INLINE void find_rows(const uint8_t *rows[4], const Image *from, const Taps *taps, int tap)
{
    for (int i = 0; i < 4; i++)
        rows[i] = row_of(from, taps->first + min_int(tap + i, taps->count - 1));
}

AVX512 static void blend(const Image *to, const Image *from, const Taps *taps)
{
    const Image out = *to, in = *from;
    for (int y = 0; y < out.height; y++) {
        const Taps own = taps[y];
        const WeightQuad first_quad = own.quads[0];
        const uint8_t *first_rows[4], *rows[4];
        find_rows(first_rows, &in, &own, 0);
        for (int x = 0; x < out.width; x += LANES) {
            const __mmask16 wanted = (__mmask16)first(min_int(out.width - x, LANES));
            __m512i sums[4];
            add_quad(sums, first_rows, &first_quad, x, wanted, true);
            for (int tap = 4; tap < own.count; tap += 4) {
                find_rows(rows, &in, &own, tap);
                add_quad(sums, rows, &own.quads[tap / 4], x, wanted, false);
            }
            put(row_of(&out, y), x, wanted, to_levels(sums));
        }
    }
}

/* How four neighbouring results of a horizontal pass are made, a quad of taps at a time, from
   sixteen pixels of the input. Each next quad's pixels lie four further on. */
typedef struct {
    uint32_t places[LANES]; /* of the four bytes that each level is the weighted sum of */
    uint32_t weights[MOST_QUADS][3][LANES];
    int start;
    uint16_t inside[MOST_QUADS]; /* which of the sixteen the input has */
    uint8_t padding[52];
} Group;

static bool fill_group(Group *group, const Taps *taps, int x, int count, int quads, int in_width)
{
    group->start = taps[min_int(x, count - 1)].first;
    for (int quad = 0; quad < quads; quad++)
        group->inside[quad] = (uint16_t)first(in_width - group->start - 4 * quad);
    for (int lane = 0; lane < LANES; lane += 4) {
        const Taps *own = &taps[min_int(x + lane / 4, count - 1)];
        unsigned offset = (unsigned)(own->first - group->start);
        if (offset > LANES - 4)
            return false;
        for (unsigned i = 0; i < 4; i++)
            group->places[lane + i] = 0x0C080400 + 0x01010101 * (offset * PIXEL_BYTES + i);
        for (int quad = 0; quad < quads; quad++) {
            for (int digit = 0; digit < 3; digit++) {
                uint32_t weights = 0;
                if (4 * quad < own->count)
                    memcpy(&weights, own->quads[quad].digits[digit], sizeof weights);
                for (int i = 0; i < 4; i++)
                    group->weights[quad][digit][lane + i] = weights;
            }
        }
    }
    return true;
}

AVX512 INLINE __m512i sum_group(const uint8_t *row, const Group *group, const int quads)
{
    __m512i levels[MOST_QUADS], sum = _mm512_set1_epi32(HALF);
    for (int quad = 0; quad < quads; quad++)
        levels[quad] =
            _mm512_permutexvar_epi8(_mm512_loadu_si512(group->places),
                                    load(row, group->start + 4 * quad, group->inside[quad]));
    for (int digit = 0; digit < 3; digit++) {
        sum = digit ? _mm512_slli_epi32(sum, 8) : sum;
        for (int quad = 0; quad < quads; quad++)
            sum = _mm512_dpbusd_epi32(sum, levels[quad],
                                      _mm512_loadu_si512(group->weights[quad][digit]));
    }
    return sum;
}

AVX512 INLINE void blend_groups(const Image out, const Image in, const Group *restrict groups,
                                const int quads)
{
    const __m512i in_order =
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (int top = 0; top < out.height; top += STRIP_ROWS) {
        for (int x = 0; x < out.width; x += LANES) {
            const __mmask16 wanted = (__mmask16)first(out.width - x);
            for (int y = top; y < min_int(top + STRIP_ROWS, out.height); y++) {
                __m512i sums[4];
                for (int i = 0; i < 4; i++)
                    sums[i] = sum_group(row_of(&in, y), &groups[x / 4 + i], quads);
                put(row_of(&out, y), x, wanted,
                    _mm512_permutexvar_epi32(in_order, to_levels(sums)));
            }
        }
    }
}

AVX512 static bool blend_across(const Image *to, const Image *from, const Taps *taps,
                                Scratch *scratch)
{
    int quads = 1, count = (to->width + LANES - 1) / LANES * 4;
    for (int x = 0; x < to->width; x++)
        quads = max_int(quads, (taps[x].count + 3) / 4);
    Group *groups =
        quads <= MOST_QUADS ? scratch_reserve(scratch, SLOT_STRIPS, count * sizeof *groups) : NULL;
    for (int i = 0; i < count; i++)
        if (!groups || !fill_group(&groups[i], taps, 4 * i, to->width, quads, from->width))
            return false;
    if (quads == 1)
        blend_groups(*to, *from, groups, 1);
    else if (quads == 2)
        blend_groups(*to, *from, groups, 2);
    else if (quads == 3)
        blend_groups(*to, *from, groups, 3);
    else
        blend_groups(*to, *from, groups, 4);
    return true;
}

/* For each index, that one of 256 bytes. */
AVX512 INLINE __m512i look_up(const __m512i bytes[4], __m512i indices)
{
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices),
                                  _mm512_permutex2var_epi8(bytes[0], indices, bytes[1]),
                                  _mm512_permutex2var_epi8(bytes[2], indices, bytes[3]));
}

/* How a channel's levels are picked from 64 pixels, and looked up a byte of their values at a time.
 */
typedef struct {
    __m512i places;
    __m512i bytes[4][4]; /* the first byte of all 256 values, the second, and so on */
} Channel;

AVX512 INLINE void fill_channel(Channel *channel, const Output *to, int number, const int size)
{
    uint8_t *restrict bytes = (uint8_t *)channel->bytes, *places = (uint8_t *)&channel->places;
    const uint8_t *restrict values = (const uint8_t *)to->table + number * 256 * size;
    for (int level = 0; level < 256; level++)
        for (int byte = 0; byte < size; byte++)
            bytes[byte * 256 + level] = values[level * size + byte];
    /* In the order that interleaving the bytes, within each quarter of a vector, undoes. */
    for (int i = 0, run = 16 / size; i < 64; i++)
        places[i] =
            (uint8_t)((i % 16 / run * 4 * run + i / 16 * run + i % run) * PIXEL_BYTES + number);
}

/* Writes one channel's values for the first `count` of these pixels. */
AVX512 INLINE void store_channel(uint8_t *out, int count, const __m512i pixels[4],
                                 const Channel *channel, const Output to, const int size)
{
    const __m512i levels = look_up(pixels, channel->places);
    __m512i v[4], old[4];
    for (int byte = 0; byte < size; byte++)
        v[byte] = size == 1 && to.is_identity ? levels : look_up(channel->bytes[byte], levels);
    for (int round = 1; round < size; round *= 2) {
        for (int i = 0; i < size; i++)
            old[i] = v[i];
        for (int i = 0; i < size / 2; i++) {
            v[2 * i] = _mm512_unpacklo_epi8(old[i], old[i + size / 2]);
            v[2 * i + 1] = _mm512_unpackhi_epi8(old[i], old[i + size / 2]);
        }
    }
    for (int i = 0, left = count * size; i < size && left > 0; i++, left -= 64, out += 64) {
        if (left < 64)
            _mm512_mask_storeu_epi8(out, first(left), v[i]);
        else if (to.is_large && (uintptr_t)out % 64 == 0)
            _mm512_stream_si512((__m512i *)out, v[i]);
        else
            _mm512_storeu_si512(out, v[i]);
    }
}

AVX512 INLINE void store_planes(const Output to, const Image in, const int size)
{
    for (int number = 0; number < to.channels; number++) {
        Channel channel;
        fill_channel(&channel, &to, number, size);
        uint8_t *out = (uint8_t *)to.values + (size_t)number * in.width * in.height * size;
        for (int y = 0; y < in.height; y++) {
            for (int x = 0, count; x < in.width; x += count, out += count * size) {
                count = min_int(in.width - x, 64);
                __m512i pixels[4];
                for (int i = 0; i < 4; i++)
                    pixels[i] =
                        load(row_of(&in, y), x + i * LANES, (__mmask16)(first(count) >> i * LANES));
                store_channel(out, count, pixels, &channel, to, size);
            }
        }
    }
    _mm_sfence(); /* for other threads to see what was streamed */
}

AVX512 static void store(const Output *to, const Image *from)
{
    const bool is_planar = to->channels == 1 || (to->channels == 3 && !to->channels_last);
    if (!is_planar || to->value_bytes == 8)
        store_avx2(to, from);
    else if (to->value_bytes == 1)
        store_planes(*to, *from, 1);
    else if (to->value_bytes == 2)
        store_planes(*to, *from, 2);
    else
        store_planes(*to, *from, 4);
}

AVX512 static void apply(const Image *to, const Image *from, const Op *op)
{
    apply_effect(*to, *from, op);
}

AVX512 static void blur(const Image *to, const Image *from, Box box, uint32_t *sums)
{
    blur_columns(*to, *from, box, sums);
}

const Simd *simd_avx512(void)
{
    static const Simd simd = {
        "avx512", blend, transpose_avx2, mirror_avx2, widen_avx2,
        store,    apply, blur,           &JPEG_AVX2,  blend_across,
    };
    return cpu_has_avx512() ? &simd : NULL;
}

#else

const Simd *simd_avx512(void) { return NULL; }

#endif
