#include "scratch.h"

#include <pthread.h>
#include <stdlib.h>

#define ALIGNMENT 64
#define KEPT_BYTES_PER_SLOT (8u << 20)

static pthread_key_t key;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static bool key_made;

static void release(Scratch *scratch, Slot slot)
{
    free(scratch->memory[slot]);
    scratch->memory[slot] = NULL;
    scratch->size[slot] = 0;
}

static void destroy(void *scratch)
{
    for (Slot slot = 0; slot < SLOT_COUNT; slot++)
        release(scratch, slot);
    free(scratch);
}

static void make_key(void) { key_made = pthread_key_create(&key, destroy) == 0; }

Scratch *scratch_of_thread(void)
{
    pthread_once(&key_once, make_key);
    if (!key_made)
        return NULL;
    Scratch *scratch = pthread_getspecific(key);
    if (!scratch && (scratch = calloc(1, sizeof *scratch)) && pthread_setspecific(key, scratch)) {
        free(scratch);
        return NULL;
    }
    return scratch;
}

void *scratch_reserve(Scratch *scratch, Slot slot, size_t size)
{
#ifdef EXACT_SCRATCH /* for sanitizers, which cannot see an overrun inside a roomy slot */
    release(scratch, slot);
#endif
    if (size > scratch->size[slot]) {
        release(scratch, slot);
        void *memory;
        if (posix_memalign(&memory, ALIGNMENT, size))
            return NULL;
        scratch->memory[slot] = memory;
        scratch->size[slot] = size;
    }
    return scratch->memory[slot];
}

Image scratch_image(Scratch *scratch, Slot slot, int width, int height)
{
    size_t stride = ((size_t)width * PIXEL_BYTES + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    bool fits = (size_t)height <= PTRDIFF_MAX / stride;
    uint8_t *pixels = fits ? scratch_reserve(scratch, slot, stride * height) : NULL;
    return (Image){pixels, (ptrdiff_t)stride, width, height};
}

void scratch_trim(Scratch *scratch)
{
    for (Slot slot = 0; slot < SLOT_COUNT; slot++)
        if (scratch->size[slot] > KEPT_BYTES_PER_SLOT)
            release(scratch, slot);
}
