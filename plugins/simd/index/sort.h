/* Sorts scores, with their places, in linear time. */
#ifndef SIMD_INDEX_SORT_H
#define SIMD_INDEX_SORT_H

#include <opd/plugin.h>
#include <string.h>

struct ranked {
    uint32_t key;
    uint32_t place;
};

/* The larger the number, the smaller its key. Both zeros are equal, and NaN comes first. */
static inline uint32_t descending_key(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);

    uint32_t magnitude = bits & INT32_MAX;
    uint32_t key = bits == magnitude ? INT32_MAX - magnitude : INT32_MAX + magnitude;

    return magnitude > 0x7f800000 ? 0 : key;
}

/* By rising key; equal ones keep their order. `spare` has room for as many. A long sort pauses for
 * urgent work, but always completes. */
void sort_ranked(const opd_host *host, struct ranked *items, struct ranked *spare, int64_t count);

#endif
