/* Many small allocations that end together. A zeroed pool is empty and ready. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include <stdbool.h>
#include <stddef.h>

struct pool {
    struct pool_block *blocks;
    char *next;
    size_t room;
    size_t bytes; /* taken from the heap */
};

/* Zeroed and aligned for any type. NULL only when memory is short, even for a count of 0. */
void *pool_allocate(struct pool *pool, size_t count, size_t size);
void *pool_copy(struct pool *pool, const void *items, size_t count, size_t size);
char *pool_string(struct pool *pool, const char *text);

/* Makes room for one more item in an array that only this function has grown, and returns the
 * array, which may have moved, or NULL. */
void *pool_grow(struct pool *pool, void *items, size_t count, size_t size);

/* Appends to such an array, and counts the item. False when memory is short. */
#define POOL_APPEND(pool, items, count, item)                                                      \
    __extension__({                                                                                \
        void *grown = pool_grow(pool, items, count, sizeof *(items));                              \
        if (grown) {                                                                               \
            (items) = grown;                                                                       \
            (items)[(count)++] = (item);                                                           \
        }                                                                                          \
        grown != NULL;                                                                             \
    })

void pool_fini(struct pool *pool);

#endif
