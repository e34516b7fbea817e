#include "simd.h"

#if defined(__aarch64__) && defined(__ARM_NEON)

#include <arm_neon.h>

#define LANES 4
#define PLANAR_LANES 16 /* pixels, where each channel has a vector of its own */

static inline uint32x4_t load(const Image *image, int x, int y)
{
    return vreinterpretq_u32_u8(vld1q_u8(row_of(image, y) + (ptrdiff_t)x * PIXEL_BYTES));
}

static inline void put(const Image *image, int x, int y, uint32x4_t pixels)
{
    vst1q_u8(row_of(image, y) + (ptrdiff_t)x * PIXEL_BYTES, vreinterpretq_u8_u32(pixels));
}

static inline int32x4_t widen(uint16x4_t levels) { return vreinterpretq_s32_u32(vmovl_u16(levels)); }

static inline uint8x8_t narrow(int32x4_t front, int32x4_t back)
{
    int16x8_t sums = vcombine_s16(vshrn_n_s32(front, 16), vshrn_n_s32(back, 16));
    return vqshrun_n_s16(sums, WEIGHT_BITS - 16);
}

static inline uint32x4_t blend_block(const Image *from, const Taps *taps, int x)
{
    int32x4_t sum[4];
    for (int i = 0; i < 4; i++)
        sum[i] = vdupq_n_s32(1 << (WEIGHT_BITS - 1));
    for (int tap = 0; tap < taps->count; tap++) {
        uint8x16_t levels = vreinterpretq_u8_u32(load(from, x, taps->first + tap));
        uint16x8_t front = vmovl_u8(vget_low_u8(levels)), back = vmovl_high_u8(levels);
        int32_t weight = weight_of(taps, tap);
        sum[0] = vmlaq_n_s32(sum[0], widen(vget_low_u16(front)), weight);
        sum[1] = vmlaq_n_s32(sum[1], widen(vget_high_u16(front)), weight);
        sum[2] = vmlaq_n_s32(sum[2], widen(vget_low_u16(back)), weight);
        sum[3] = vmlaq_n_s32(sum[3], widen(vget_high_u16(back)), weight);
    }
    return vreinterpretq_u32_u8(vcombine_u8(narrow(sum[0], sum[1]), narrow(sum[2], sum[3])));
}

/* The loops below work on copies of their arguments, which the compiler may keep in registers. */
static void blend(const Image *to, const Image *from, const Taps *taps)
{
    const Image out = *to, in = *from;
    if (out.width < LANES) {
        blend_scalar(to, from, taps);
        return;
    }
    for (int y = 0; y < out.height; y++) {
        const Taps row_taps = taps[y];
        FOR_EACH_BLOCK(x, out.width, LANES)
            put(&out, x, y, blend_block(&in, &row_taps, x));
    }
}

static void transpose(const Image *to, const Image *from)
{
    const Image out = *to, in = *from;
    if (in.width < LANES || in.height < LANES) {
        transpose_scalar(to, from);
        return;
    }
    FOR_EACH_BLOCK(y, in.height, LANES) {
        FOR_EACH_BLOCK(x, in.width, LANES) {
            uint32x4x2_t even = vzipq_u32(load(&in, x, y), load(&in, x, y + 2));
            uint32x4x2_t odd = vzipq_u32(load(&in, x, y + 1), load(&in, x, y + 3));
            for (int half = 0; half < 2; half++) {
                put(&out, y, x + 2 * half, vzip1q_u32(even.val[half], odd.val[half]));
                put(&out, y, x + 2 * half + 1, vzip2q_u32(even.val[half], odd.val[half]));
            }
        }
    }
}

static void mirror(const Image *to, const Image *from)
{
    const Image out = *to, in = *from;
    if (out.width < LANES) {
        mirror_scalar(to, from);
        return;
    }
    for (int y = 0; y < out.height; y++) {
        FOR_EACH_BLOCK(x, out.width, LANES) {
            uint32x4_t swapped = vrev64q_u32(load(&in, out.width - LANES - x, y));
            put(&out, x, y, vextq_u32(swapped, swapped, 2));
        }
    }
}

static void widen_pixels(uint8_t *to, const uint8_t *from, int count)
{
    if (count < PLANAR_LANES) {
        widen_scalar(to, from, count);
        return;
    }
    FOR_EACH_BLOCK(x, count, PLANAR_LANES) {
        uint8x16x3_t rgb = vld3q_u8(from + (ptrdiff_t)x * 3);
        uint8x16x4_t padded = {{rgb.val[0], rgb.val[1], rgb.val[2], vdupq_n_u8(0)}};
        vst4q_u8(to + (ptrdiff_t)x * PIXEL_BYTES, padded);
    }
}

static void store_levels(uint8_t *to, const Image in)
{
    for (int y = 0; y < in.height; y++, to += (ptrdiff_t)in.width * 3) {
        FOR_EACH_BLOCK(x, in.width, PLANAR_LANES) {
            uint8x16x4_t padded = vld4q_u8(row_of(&in, y) + (ptrdiff_t)x * PIXEL_BYTES);
            uint8x16x3_t rgb = {{padded.val[0], padded.val[1], padded.val[2]}};
            vst3q_u8(to + (ptrdiff_t)x * 3, rgb);
        }
    }
}

/* NEON has no gather, so looking values up stays scalar. */
static void store(const Output *to, const Image *from)
{
    if (to->is_identity && to->channels == 3 && to->channels_last && from->width >= PLANAR_LANES)
        store_levels(to->values, *from);
    else
        store_scalar(to, from);
}

const Simd *simd_neon(void)
{
    /* NEON is the baseline, so the compiler vectorises the plain effects and blur with it.
       libjpeg-turbo has NEON loops of its own for the inverse DCT and the colours. */
    static const Simd simd = {
        "neon", blend, transpose, mirror, widen_pixels, store, apply_scalar, blur_scalar, NULL, NULL,
    };
    return &simd;
}

#else

const Simd *simd_neon(void) { return NULL; }

#endif
