/* Runs the kernel without Python or libjpeg, so that it can be built for another processor.
   Usage: driver INSTRUCTION_SET < cases > results. test_kernel_simd.py writes the cases. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "render.h"

typedef struct {
    int32_t width, height, program_bytes, value_bytes, channels_last, key;
} Case;

static void require(bool condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "%s\n", complaint);
        exit(1);
    }
}

static void take(void *into, size_t size)
{
    require(fread(into, 1, size, stdin) == size, "the input ends within a case");
}

static void run_case(const Case *each, const Simd *simd, Scratch *scratch)
{
    Op ops[MAX_OPS * (1 + TABLE_BYTES / sizeof(Op))];
    uint64_t table[3 * 256];
    take(ops, each->program_bytes);
    Program program = {ops, ops + each->program_bytes / sizeof *ops};
    take(table, 3 * 256 * each->value_bytes);
    Image source = scratch_image(scratch, SLOT_FILE, each->width, each->height);
    for (int y = 0; y < source.height; y++)
        take(row_of(&source, y), (size_t)source.width * PIXEL_BYTES);

    Steps steps;
    Regions regions;
    require(resolve_steps(&steps, program, each->width, each->height, each->key, 0) == DONE,
            "the program does not fit the image");
    find_regions(&regions, &steps);
    Image image = part_of(&source, regions.needed[0]);
    require(render(&image, &steps, &regions, scratch, simd) == DONE, "out of memory");

    size_t size = (size_t)3 * steps.width * steps.height * each->value_bytes;
    Output output = {.values = malloc(size), .table = table, .value_bytes = each->value_bytes,
                     .channels = 3, .channels_last = each->channels_last};
    simd->store(&output, &image);
    fwrite(output.values, 1, size, stdout);
    free(output.values);
}

int main(int count, char **arguments)
{
    const Simd *all[] = {simd_avx2(), simd_neon(), simd_scalar()}, *simd = NULL;
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (count == 2 && all[i] && strcmp(all[i]->name, arguments[1]) == 0)
            simd = all[i];
    require(simd, "this processor lacks that instruction set");
    for (Case each; fread(&each, sizeof each, 1, stdin);)
        run_case(&each, simd, scratch_of_thread());
    return 0;
}
