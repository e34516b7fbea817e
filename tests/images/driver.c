/* Runs the kernel without Python, so that it can be built for another processor or library.
   Usage: driver INSTRUCTION_SET < cases > results. cases.py writes the cases. The first byte of the
   results tells whether the kernel's own decoder is in use. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jpeg.h"
#include "sample.h"

/* The program, the table and the source follow it. A source without a width is a JPEG file. */
typedef struct {
    int32_t program_bytes, source_bytes, source_width, source_channels;
    int32_t width, height, channels, channels_last, value_bytes, is_identity, reduced_decode;
    int32_t is_png;
} Case;

static void require(bool condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "%s\n", complaint);
        exit(1);
    }
}

static void *take(size_t size)
{
    void *memory = malloc(size + 1);
    require(memory && fread(memory, 1, size, stdin) == size, "the input ends within a case");
    return memory;
}

static void run_case(const Case *each, const Simd *simd)
{
    Op *ops = take(each->program_bytes);
    void *table = take(3 * 256 * each->value_bytes), *data = take(each->source_bytes);
    const int channels = each->source_channels, row_bytes = each->source_width * channels;
    const Source source = {
        .is_jpeg = !row_bytes,
        .lines = {each->is_png ? data : NULL, each->source_width,
                  each->source_bytes / (row_bytes + 1), channels},
        .data = data,
        .size = each->source_bytes,
        .width = each->source_width,
        .height = row_bytes ? each->source_bytes / row_bytes : 0,
        .strides = {row_bytes, channels, channels > 1},
        .is_padded = channels == PIXEL_BYTES,
        .program = {ops, ops + each->program_bytes / sizeof *ops},
    };
    const Recipe recipe = {.width = each->width, .height = each->height, .max_pixels = 1e9,
                           .reduced_decode = each->reduced_decode, .simd = simd};
    const size_t size = (size_t)each->channels * each->width * each->height * each->value_bytes;
    const Output output = {.values = malloc(size), .table = table, .value_bytes = each->value_bytes,
                           .channels = each->channels, .channels_last = each->channels_last,
                           .is_identity = each->is_identity};
    Timing timing = {0};
    require(make_sample(&output, &source, &recipe, &timing) == DONE, "a case has failed");
    fwrite(output.values, 1, size, stdout);
    free(output.values), free(data), free(table), free(ops);
}

int main(int count, char **arguments)
{
    const Simd *all[] = {simd_avx2(), simd_neon(), simd_scalar()}, *simd = NULL;
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (count == 2 && all[i] && strcmp(all[i]->name, arguments[1]) == 0)
            simd = all[i];
    require(simd, "this processor lacks that instruction set");
    putchar(jpeg_own_decoder_agrees());
    for (Case each; fread(&each, sizeof each, 1, stdin);)
        run_case(&each, simd);
    return 0;
}
