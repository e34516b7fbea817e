#include "simd.h"

#ifdef X86_64

#include <immintrin.h>
#include <string.h>

#include "effects.h"

/* Only these functions use AVX2, so the module still loads on a processor without it. */
#define AVX2 TARGET("avx2")
#define LANES 8

AVX2 INLINE __m256i load(const uint8_t *row, int x)
{
    return _mm256_loadu_si256((const __m256i *)(row + (ptrdiff_t)x * PIXEL_BYTES));
}

AVX2 INLINE void put(uint8_t *row, int x, __m256i pixels)
{
    _mm256_storeu_si256((__m256i *)(row + (ptrdiff_t)x * PIXEL_BYTES), pixels);
}

AVX2 INLINE __m256i spread(const int16_t pair[2])
{
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
}

AVX2 INLINE __m256i blend_block(const Image *from, const Taps *taps, int x)
{
    const __m256i zero = _mm256_setzero_si256();
    __m256i high[4], low[4];
    for (int i = 0; i < 4; i++) {
        high[i] = zero;
        low[i] = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1));
    }
    const uint8_t *row = row_of(from, taps->first);
    for (unsigned tap = 0, left = taps->count;; left -= 2, tap += 2, row += 2 * from->stride) {
        const WeightQuad *quad = &taps->quads[tap / 4];
        __m256i upper = load(row, x), lower = load(left > 1 ? row + from->stride : row, x);
        __m256i front = _mm256_unpacklo_epi8(upper, lower);
        __m256i back = _mm256_unpackhi_epi8(upper, lower);
        __m256i levels[4] = {_mm256_unpacklo_epi8(front, zero), _mm256_unpackhi_epi8(front, zero),
                             _mm256_unpacklo_epi8(back, zero), _mm256_unpackhi_epi8(back, zero)};
        __m256i high_weights = spread(quad->high + tap % 4);
        __m256i low_weights = spread(quad->low + tap % 4);
        for (int i = 0; i < 4; i++) {
            high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(levels[i], high_weights));
            low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(levels[i], low_weights));
        }
        if (left <= 2)
            break;
    }
    __m256i sum[4];
    for (int i = 0; i < 4; i++) {
        __m256i whole = _mm256_add_epi32(_mm256_slli_epi32(high[i], WEIGHT_LOW_BITS), low[i]);
        sum[i] = _mm256_srai_epi32(whole, WEIGHT_BITS);
    }
    return _mm256_packus_epi16(_mm256_packs_epi32(sum[0], sum[1]),
                               _mm256_packs_epi32(sum[2], sum[3]));
}

/* The loops below work on copies of their arguments, which the compiler may keep in registers. */
AVX2 static void blend(const Image *to, const Image *from, const Taps *taps)
{
    const Image out = *to, in = *from;
    if (out.width < LANES) {
        blend_scalar(to, from, taps);
        return;
    }
    for (int y = 0; y < out.height; y++) {
        const Taps row_taps = taps[y];
        FOR_EACH_BLOCK(x, out.width, LANES)
            put(row_of(&out, y), x, blend_block(&in, &row_taps, x));
    }
}

/* Four pixels from each of two rows that lie four apart. */
AVX2 INLINE __m256i load_halves(const Image *image, int x, int y)
{
    const uint8_t *upper = row_of(image, y) + (ptrdiff_t)x * PIXEL_BYTES;
    __m256i pixels = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)upper));
    return _mm256_inserti128_si256(pixels,
                                   _mm_loadu_si128((const __m128i *)(upper + 4 * image->stride)), 1);
}

AVX2 void transpose_avx2(const Image *to, const Image *from)
{
    const Image out = *to, in = *from;
    if (in.width < 4 || in.height < LANES) {
        transpose_scalar(to, from);
        return;
    }
    FOR_EACH_BLOCK(y, in.height, LANES) {
        FOR_EACH_BLOCK(x, in.width, 4) {
            __m256i a = load_halves(&in, x, y), b = load_halves(&in, x, y + 1);
            __m256i c = load_halves(&in, x, y + 2), d = load_halves(&in, x, y + 3);
            __m256i ab_front = _mm256_unpacklo_epi32(a, b), ab_back = _mm256_unpackhi_epi32(a, b);
            __m256i cd_front = _mm256_unpacklo_epi32(c, d), cd_back = _mm256_unpackhi_epi32(c, d);
            put(row_of(&out, x), y, _mm256_unpacklo_epi64(ab_front, cd_front));
            put(row_of(&out, x + 1), y, _mm256_unpackhi_epi64(ab_front, cd_front));
            put(row_of(&out, x + 2), y, _mm256_unpacklo_epi64(ab_back, cd_back));
            put(row_of(&out, x + 3), y, _mm256_unpackhi_epi64(ab_back, cd_back));
        }
    }
}

AVX2 void mirror_avx2(const Image *to, const Image *from)
{
    const Image out = *to, in = *from;
    if (out.width < LANES) {
        mirror_scalar(to, from);
        return;
    }
    const __m256i reversed = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
    for (int y = 0; y < out.height; y++) {
        FOR_EACH_BLOCK(x, out.width, LANES) {
            __m256i pixels = load(row_of(&in, y), out.width - LANES - x);
            put(row_of(&out, y), x, _mm256_permutevar8x32_epi32(pixels, reversed));
        }
    }
}

AVX2 void widen_avx2(uint8_t *to, const uint8_t *from, int count)
{
    if (count < LANES) {
        widen_scalar(to, from, count);
        return;
    }
    /* The second half is loaded four bytes early, so that it ends where the pixels do. */
    const __m256i spaced = _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4,
                                            5, 6, -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1);
    FOR_EACH_BLOCK(x, count, LANES) {
        const uint8_t *in = from + (ptrdiff_t)x * 3;
        __m256i bytes = _mm256_loadu2_m128i((const __m128i *)(in + 8), (const __m128i *)in);
        put(to, x, _mm256_shuffle_epi8(bytes, spaced));
    }
}

AVX2 static void store_levels(uint8_t *to, const Image in)
{
    const __m256i packed = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const __m256i joined = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7);
    for (int y = 0; y < in.height; y++, to += (ptrdiff_t)in.width * 3) {
        FOR_EACH_BLOCK(x, in.width, LANES) {
            __m256i bytes = _mm256_shuffle_epi8(load(row_of(&in, y), x), packed);
            bytes = _mm256_permutevar8x32_epi32(bytes, joined);
            uint8_t *out = to + (ptrdiff_t)x * 3;
            _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
            _mm_storel_epi64((__m128i *)(out + 16), _mm256_extracti128_si256(bytes, 1));
        }
    }
}

/* Past the cache, which spares reading the old values and leaves Python's own memory in it. */
AVX2 static void stream_words(uint32_t *to, const uint32_t *table, const Image in, int channels)
{
    for (int channel = 0; channel < channels; channel++, table += 256) {
        for (int y = 0; y < in.height; y++) {
            const uint8_t *levels = row_of(&in, y) + channel;
            for (int x = 0; x < in.width; x += 4, levels += 4 * PIXEL_BYTES, to += 4)
                _mm_stream_si128((__m128i *)to,
                                 _mm_setr_epi32((int)table[levels[0]], (int)table[levels[4]],
                                                (int)table[levels[8]], (int)table[levels[12]]));
        }
    }
    _mm_sfence(); /* for other threads to see it */
}

/* Looking values up with gathers was measured to be no faster than the scalar loop. */
AVX2 void store_avx2(const Output *to, const Image *from)
{
    if (to->is_identity && to->channels == 3 && to->channels_last && from->width >= LANES)
        store_levels(to->values, *from);
    else if (to->is_large && to->value_bytes == 4 && !to->channels_last && from->width % 4 == 0 &&
             (uintptr_t)to->values % 16 == 0)
        stream_words(to->values, to->table, *from, to->channels);
    else
        store_scalar(to, from);
}

AVX2 static void apply(const Image *to, const Image *from, const Op *op)
{
    apply_effect(*to, *from, op);
}

AVX2 static void blur(const Image *to, const Image *from, Box box, uint32_t *sums)
{
    blur_columns(*to, *from, box, sums);
}

const Simd *simd_avx2(void)
{
    static const Simd simd = {
        "avx2", blend, transpose_avx2, mirror_avx2, widen_avx2, store_avx2,
        apply,  blur,  &JPEG_AVX2,     NULL,
    };
    return cpu_has_avx2() ? &simd : NULL;
}

#else

const Simd *simd_avx2(void) { return NULL; }

#endif
