/* The inverse DCT, the smoothing of chroma and the colour conversion, in libjpeg's arithmetic. */
#include "simd.h"

#ifdef X86_64

#include <immintrin.h>

#define AVX2 TARGET("avx2")

/* Each pair of 16-bit numbers, as a * first + b * second. */
AVX2 INLINE __m256i weigh(__m256i pairs, int first, int second)
{
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(second * 65536 + (first & 65535)));
}

/* The 8-point transform of inputs 0 and 4, 2 and 6, 1 and 3, and 5 and 7. The weights, out of 8192,
   are those of libjpeg's JDCT_ISLOW with its butterflies multiplied out. */
AVX2 INLINE void transform(__m256i out[8], __m256i in04, __m256i in26, __m256i in13, __m256i in57,
                           int bias, int shift)
{
    static const int ODD[4][4] = {
        {11363, 9633, 6437, 2260},
        {9633, -2259, -11362, -6436},
        {6437, -11362, 2261, 9633},
        {2260, -6436, 9633, -11363},
    };
    const __m256i start = _mm256_set1_epi32(bias * (1 << shift) + (1 << (shift - 1)));
    __m256i sum = _mm256_add_epi32(weigh(in04, 8192, 8192), start);
    __m256i difference = _mm256_add_epi32(weigh(in04, 8192, -8192), start);
    __m256i outer = weigh(in26, 10703, 4433), inner = weigh(in26, 4433, -10704);
    __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                       _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
    for (int i = 0; i < 4; i++) {
        __m256i odd =
            _mm256_add_epi32(weigh(in13, ODD[i][0], ODD[i][1]), weigh(in57, ODD[i][2], ODD[i][3]));
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
        out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
}

/* Down the columns of two blocks, one in each half of the vectors. */
AVX2 INLINE void transform_columns(__m256i v[8], int bias, int shift)
{
    __m256i front[8], back[8];
    transform(front, _mm256_unpacklo_epi16(v[0], v[4]), _mm256_unpacklo_epi16(v[2], v[6]),
              _mm256_unpacklo_epi16(v[1], v[3]), _mm256_unpacklo_epi16(v[5], v[7]), bias, shift);
    transform(back, _mm256_unpackhi_epi16(v[0], v[4]), _mm256_unpackhi_epi16(v[2], v[6]),
              _mm256_unpackhi_epi16(v[1], v[3]), _mm256_unpackhi_epi16(v[5], v[7]), bias, shift);
    for (int i = 0; i < 8; i++)
        v[i] = _mm256_packs_epi32(front[i], back[i]);
}

/* Three of these transpose both blocks. */
AVX2 INLINE void interleave_rows(__m256i v[8])
{
    __m256i mixed[8];
    for (int i = 0; i < 4; i++) {
        mixed[2 * i] = _mm256_unpacklo_epi16(v[i], v[i + 4]);
        mixed[2 * i + 1] = _mm256_unpackhi_epi16(v[i], v[i + 4]);
    }
    for (int i = 0; i < 8; i++)
        v[i] = mixed[i];
}

AVX2 INLINE void interleave_bytes(__m256i v[4])
{
    __m256i a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = _mm256_unpacklo_epi8(a, c), v[1] = _mm256_unpackhi_epi8(a, c);
    v[2] = _mm256_unpacklo_epi8(b, d), v[3] = _mm256_unpackhi_epi8(b, d);
}

AVX2 static bool inverse_dct(uint8_t *to, ptrdiff_t stride, int16_t *blocks, int count,
                             const uint16_t *steps)
{
    __m256i sizes = _mm256_setzero_si256();
    for (; count > 0; count -= 2, blocks += 2 * 64, to += 2 * 8) {
        const __m128i *rows = (const __m128i *)blocks;
        __m256i v[8], bytes[4];
        for (int i = 0; i < 8; i++) {
            __m256i step = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)steps + i));
            v[i] = _mm256_mullo_epi16(_mm256_loadu2_m128i(rows + 8 + i, rows + i), step);
        }
        transform_columns(v, 0, 11);
        for (int i = 0; i < 8; i++)
            sizes = _mm256_or_si256(sizes, _mm256_abs_epi16(v[i]));
        for (int i = 0; i < 3; i++)
            interleave_rows(v);
        transform_columns(v, 128, 18);
        for (int i = 0; i < 4; i++)
            bytes[i] = _mm256_packus_epi16(v[2 * i], v[2 * i + 1]);
        for (int i = 0; i < 3; i++)
            interleave_bytes(bytes);
        for (int i = 0; i < 4; i++) {
            __m256i two_rows = _mm256_permute4x64_epi64(bytes[i], 0xD8);
            _mm256_storeu2_m128i((__m128i *)(to + (2 * i + 1) * stride),
                                 (__m128i *)(to + 2 * i * stride), two_rows);
        }
        for (int i = 0; i < 8; i++)
            _mm256_storeu_si256((__m256i *)blocks + i, _mm256_setzero_si256());
    }
    /* Below this, four times what a picture gives, no sum overflows here or in libjpeg. */
    return _mm256_testz_si256(sizes, _mm256_set1_epi16(-(1 << 14)));
}

/* The levels of the even and the odd pixels among 32, in 16 bits each. */
typedef struct {
    __m256i even, odd;
} Levels;

AVX2 INLINE Levels load_levels(const uint8_t *from)
{
    __m256i bytes = _mm256_loadu_si256((const __m256i *)from);
    return (Levels){_mm256_and_si256(bytes, _mm256_set1_epi16(255)), _mm256_srli_epi16(bytes, 8)};
}

AVX2 INLINE __m256i widen(const uint8_t *from)
{
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)from));
}

AVX2 INLINE __m256i three_to_one(__m256i most, __m256i least)
{
    return _mm256_add_epi16(_mm256_add_epi16(most, most), _mm256_add_epi16(most, least));
}

/* libjpeg's "fancy" upsampling, whose rounding alternates from column to column. */
AVX2 INLINE Levels smooth(const uint8_t *row, const uint8_t *next_row, int down)
{
    __m256i sums[3];
    for (int i = 0; i < 3; i++)
        sums[i] = three_to_one(widen(row + i - 1), widen(next_row + i - 1));
    __m256i even =
        _mm256_add_epi16(three_to_one(sums[1], sums[0]), _mm256_set1_epi16(down == 2 ? 8 : 4));
    __m256i odd =
        _mm256_add_epi16(three_to_one(sums[1], sums[2]), _mm256_set1_epi16(down == 2 ? 7 : 8));
    return (Levels){_mm256_srli_epi16(even, 4), _mm256_srli_epi16(odd, 4)};
}

/* Gives red, green and blue, not yet clamped. Each weight has had a whole number taken out, so that
   it fits 16 bits. For all 256 levels, the 15-bit ones round as libjpeg's 16-bit ones do. */
AVX2 INLINE void to_rgb(__m256i rgb[3], __m256i luma, __m256i cb, __m256i cr)
{
    const __m256i centre = _mm256_set1_epi16(128), half = _mm256_set1_epi32(1 << 15);
    cb = _mm256_sub_epi16(cb, centre), cr = _mm256_sub_epi16(cr, centre);
    __m256i front = _mm256_add_epi32(weigh(_mm256_unpacklo_epi16(cb, cr), -22554, 18734), half);
    __m256i back = _mm256_add_epi32(weigh(_mm256_unpackhi_epi16(cb, cr), -22554, 18734), half);
    __m256i green = _mm256_packs_epi32(_mm256_srai_epi32(front, 16), _mm256_srai_epi32(back, 16));
    __m256i red = _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13173));
    __m256i blue = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(25297));
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(luma, cr), red);
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(luma, cr), green);
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(luma, cb), blue);
}

/* 32 pixels, from the bytes of their channels. */
AVX2 INLINE void put_pixels(uint8_t *to, __m256i red, __m256i green, __m256i blue)
{
    __m256i v[4] = {red, green, blue, _mm256_setzero_si256()};
    interleave_bytes(v);
    interleave_bytes(v);
    __m256i *out = (__m256i *)to;
    for (int i = 0; i < 2; i++) {
        _mm256_storeu_si256(out + i, _mm256_permute2x128_si256(v[2 * i], v[2 * i + 1], 0x20));
        _mm256_storeu_si256(out + i + 2, _mm256_permute2x128_si256(v[2 * i], v[2 * i + 1], 0x31));
    }
}

AVX2 static void to_pixels(uint8_t *to, const Components *components, int count)
{
    const Components from = *components;
    const __m256i in_order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    for (int x = 0; x < count; x += JPEG_RUN, to += JPEG_RUN * PIXEL_BYTES) {
        if (!from.chroma[0]) {
            __m256i grey = _mm256_loadu_si256((const __m256i *)(from.luma + x));
            put_pixels(to, grey, grey, grey);
            continue;
        }
        Levels luma = load_levels(from.luma + x), chroma[2];
        for (int i = 0; i < 2; i++)
            chroma[i] = from.across == 1 ? load_levels(from.chroma[i] + x)
                                         : smooth(from.chroma[i] + x / 2,
                                                  from.next_chroma[i] + x / 2, from.down);
        __m256i even[3], odd[3], rgb[3];
        to_rgb(even, luma.even, chroma[0].even, chroma[1].even);
        to_rgb(odd, luma.odd, chroma[0].odd, chroma[1].odd);
        for (int i = 0; i < 3; i++)
            rgb[i] = _mm256_shuffle_epi8(_mm256_packus_epi16(even[i], odd[i]), in_order);
        put_pixels(to, rgb[0], rgb[1], rgb[2]);
    }
}

const JpegLoops JPEG_AVX2 = {inverse_dct, to_pixels};

#endif
