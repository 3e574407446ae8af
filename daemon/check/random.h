/* Seeded numbers (SplitMix64), the same on every machine. */
#ifndef CHECK_RANDOM_H
#define CHECK_RANDOM_H

#include <stdbool.h>
#include <stdint.h>

struct random {
    uint64_t state;
};

static inline uint64_t random_next(struct random *random)
{
    uint64_t x = random->state += 0x9e3779b97f4a7c15U;

    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* A sequence of its own for each salt. */
static inline struct random random_fork(struct random parent, uint64_t salt)
{
    struct random child = {random_next(&parent) ^ salt};

    return (struct random){random_next(&child)};
}

/* Both ends included. */
static inline int64_t random_between(struct random *random, int64_t least, int64_t most)
{
    return least + (int64_t)(random_next(random) % (uint64_t)(most - least + 1));
}

static inline bool random_one_in(struct random *random, int64_t odds)
{
    return random_between(random, 1, odds) == 1;
}

static inline double random_real(struct random *random, double least, double most)
{
    return least + (most - least) * (double)(random_next(random) >> 11) * 0x1p-53;
}

#endif
