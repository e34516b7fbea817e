/* Working memory that a thread keeps between samples, which spares it the page faults. */
#ifndef THREADLOADER_SCRATCH_H
#define THREADLOADER_SCRATCH_H

#include "image.h"

typedef enum {
    SLOT_HUFFMAN,
    SLOT_IMAGE_A,
    SLOT_IMAGE_B,
    SLOT_STRIPS,
    SLOT_TABLE,
    SLOT_COUNT,
} Slot;

typedef struct {
    void *memory[SLOT_COUNT];
    size_t size[SLOT_COUNT];
} Scratch;

/* The calling thread's scratch, freed when the thread ends. NULL without memory. */
Scratch *scratch_of_thread(void);

/* At least `size` bytes, or NULL. What the slot held before may be lost. */
void *scratch_reserve(Scratch *scratch, Slot slot, size_t size);

/* An uninitialised image in `slot`. Its pixels are NULL without memory. */
Image scratch_image(Scratch *scratch, Slot slot, int width, int height);

/* Frees the slots that an unusually large sample blew up. */
void scratch_trim(Scratch *scratch);

#endif
