#include "scratch.h"

#include <stdlib.h>

#define ALIGNMENT 64
#define KEPT_BYTES_PER_SLOT (8u << 20)

static ThreadKey key;
static Once key_once = ONCE_INIT;
static bool key_made;

#ifdef EXACT_SCRATCH /* for sanitizers, which cannot see an overrun inside a roomy slot */
#define ROOM_FOR(size) (size)
#define GIVE_BACK(memory, size) free(memory)

static void *obtain(size_t size)
{
    void *memory;
    return posix_memalign(&memory, ALIGNMENT, size) ? NULL : memory;
}
#else
/* Pages cost nothing until they are touched. malloc would keep those that are given back. */
#define ROOM_FOR(size) ((size) < KEPT_BYTES_PER_SLOT ? KEPT_BYTES_PER_SLOT : (size))
#define GIVE_BACK(memory, size) unmap_pages(memory, size)

/* A larger size serves one sample, so every page is a fault. */
static void *obtain(size_t size) { return map_pages(size, size > KEPT_BYTES_PER_SLOT); }
#endif

static void release(Scratch *scratch, Slot slot)
{
    if (scratch->memory[slot])
        GIVE_BACK(scratch->memory[slot], scratch->size[slot]);
    scratch->memory[slot] = NULL;
    scratch->size[slot] = 0;
}

static void destroy(void *scratch)
{
    for (Slot slot = 0; slot < SLOT_COUNT; slot++)
        release(scratch, slot);
    free(scratch);
}

static void make_key(void) { key_made = make_thread_key(&key, destroy); }

Scratch *scratch_of_thread(void)
{
    run_once(&key_once, make_key);
    if (!key_made)
        return NULL;
    Scratch *scratch = thread_value(key);
    if (!scratch && (scratch = calloc(1, sizeof *scratch)) && !set_thread_value(key, scratch)) {
        free(scratch);
        return NULL;
    }
    return scratch;
}

void *scratch_reserve(Scratch *scratch, Slot slot, size_t size)
{
#ifdef EXACT_SCRATCH
    release(scratch, slot);
#endif
    if (size > scratch->size[slot]) {
        release(scratch, slot);
        if ((scratch->memory[slot] = obtain(ROOM_FOR(size))))
            scratch->size[slot] = ROOM_FOR(size);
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
