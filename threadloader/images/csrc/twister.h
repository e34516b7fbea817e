/* torch's generator for the CPU: MT19937 (Matsumoto and Nishimura, 1998), and its distributions. */
#ifndef THREADLOADER_TWISTER_H
#define THREADLOADER_TWISTER_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define TWISTER_WORDS 624
#define MOST_RANGE ((1 << 28) - 1) /* for a larger one torch takes two words */

/* The start of what Generator.get_state() returns. */
typedef struct {
    uint64_t seed;
    int32_t left, is_seeded;
    uint64_t next, words[TWISTER_WORDS];
} Twister;

/* How torch's builds differ in uniform_(). draws.py finds out which bits apply. */
enum { FUSES_MULTIPLY_ADD = 1, EXCLUDES_HIGH_END = 2 };

static inline bool twister_is_valid(const Twister *t)
{
    return t->left >= 1 && t->next <= TWISTER_WORDS && t->next + (uint64_t)t->left <= TWISTER_WORDS + 1;
}

static inline void twister_seed(Twister *t, uint64_t seed)
{
    t->seed = seed, t->left = t->is_seeded = 1, t->next = 0;
    uint32_t word = (uint32_t)seed;
    for (uint32_t i = 0; i < TWISTER_WORDS; word = 1812433253u * (word ^ word >> 30) + ++i)
        t->words[i] = word;
}

static inline uint32_t twister_word(Twister *t)
{
    if (--t->left == 0) {
        for (int i = 0, after = 1, far = 397; i < TWISTER_WORDS; i++, after++, far++) {
            after = after == TWISTER_WORDS ? 0 : after;
            far = far == TWISTER_WORDS ? 0 : far;
            uint64_t mixed = (t->words[i] & 0x80000000u) | (t->words[after] & 0x7FFFFFFFu);
            t->words[i] = t->words[far] ^ mixed >> 1 ^ (mixed & 1) * 0x9908B0DFu;
        }
        t->left = TWISTER_WORDS, t->next = 0;
    }
    uint32_t word = (uint32_t)t->words[t->next++];
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C5680u;
    word ^= word << 15 & 0xEFC60000u;
    return word ^ word >> 18;
}

static inline float twister_uniform(Twister *t, int flavour, float low, float high)
{
    float share = (float)(twister_word(t) & 0xFFFFFF) * 0x1p-24f, span = high - low;
    float value = flavour & FUSES_MULTIPLY_ADD ? fmaf(share, span, low) : share * span + low;
    return flavour & EXCLUDES_HIGH_END && value == high ? low : value;
}

static inline int twister_up_to(Twister *t, int most)
{
    return (int)(twister_word(t) % ((uint32_t)most + 1));
}

#endif
