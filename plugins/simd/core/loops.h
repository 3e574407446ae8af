/* The fewest nested loops that visit several tensors together, in the first one's memory order. */
#ifndef SIMD_CORE_LOOPS_H
#define SIMD_CORE_LOOPS_H

#include <opd/types.h>
#include <stdlib.h>

#define LOOPS_TENSORS 4

struct loop {
    int64_t size;
    int64_t strides[LOOPS_TENSORS];
};

/* Innermost first. A zeroed one is empty. */
struct loops {
    int count;
    struct loop of[OPD_MAX_RANK + 1];
};

/* An input's stride along one of the output's axes. */
static inline int64_t broadcast_stride(const opd_tensor *input, const opd_tensor *output, int axis)
{
    int own = axis - (output->rank - input->rank);

    return own >= 0 && input->shape[own] > 1 ? input->strides[own] : 0;
}

static inline void loops_add(struct loops *loops, struct loop loop)
{
    if (loop.size == 1) {
        return;
    }
    int place = loops->count++;
    for (; place > 0 && llabs(loops->of[place - 1].strides[0]) > llabs(loop.strides[0]); place--) {
        loops->of[place] = loops->of[place - 1];
    }
    loops->of[place] = loop;
}

/* Joins neighbours where the strides allow, and makes up at least two loops. */
static inline void loops_finish(struct loops *loops)
{
    int count = loops->count > 0;

    for (int i = 1; i < loops->count; i++) {
        struct loop *inner = &loops->of[count - 1];
        bool joins = true;

        for (int tensor = 0; tensor < LOOPS_TENSORS; tensor++) {
            joins &= loops->of[i].strides[tensor] == inner->strides[tensor] * inner->size;
        }
        if (joins) {
            inner->size *= loops->of[i].size;
        } else {
            loops->of[count++] = loops->of[i];
        }
    }
    for (; count < 2; count++) {
        loops->of[count] = (struct loop){.size = 1};
    }
    loops->count = count;
}

/* The iterations of the loops from `first` outwards. */
static inline int64_t loops_iterations(const struct loops *loops, int first)
{
    int64_t iterations = 1;

    for (int i = first; i < loops->count; i++) {
        iterations *= loops->of[i].size;
    }
    return iterations;
}

/* Where each tensor stands at one of those iterations. */
static inline void loops_locate(const struct loops *loops, int first, int64_t iteration,
                                int64_t offsets[LOOPS_TENSORS])
{
    for (int tensor = 0; tensor < LOOPS_TENSORS; tensor++) {
        offsets[tensor] = 0;
    }
    for (int i = first; i < loops->count && iteration > 0; i++) {
        for (int tensor = 0; tensor < LOOPS_TENSORS; tensor++) {
            offsets[tensor] += iteration % loops->of[i].size * loops->of[i].strides[tensor];
        }
        iteration /= loops->of[i].size;
    }
}

#endif
