/* Size arithmetic that saturates at SIZE_MAX, which no allocation or limit accepts. */
#ifndef BASE_SIZE_H
#define BASE_SIZE_H

#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline size_t size_add(size_t a, size_t b)
{
    size_t sum;

    return __builtin_add_overflow(a, b, &sum) ? SIZE_MAX : sum;
}

/* Stops at 0. */
static inline size_t size_subtract(size_t a, size_t b)
{
    return a > b ? a - b : 0;
}

static inline size_t size_multiply(size_t a, size_t b)
{
    size_t product;

    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

/* `alignment` is a power of two. */
static inline size_t size_align(size_t size, size_t alignment)
{
    return size > SIZE_MAX - alignment ? SIZE_MAX : (size + alignment - 1) & ~(alignment - 1);
}

static inline size_t size_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t size_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

#endif
