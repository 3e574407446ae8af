/* Keeps packed weights in files that workers map, so that they share one copy, and a later load
 * packs nothing. Any thread may call, and any number of processes may use one folder.
 *
 * A file is named by its key, and ends with a checksum of the key and the weights. That is checked
 * before each mapping. While it is mapped, the file has a read lease: whoever wants to write or
 * truncate it must wait, and this process gets SIGIO, on which it must end.
 *
 * Nothing here fails. Where there is no file to be had, the caller keeps its own copy. */
#ifndef ENGINE_RUNTIME_WEIGHT_CACHE_H
#define ENGINE_RUNTIME_WEIGHT_CACHE_H

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "daemon/registry/digest.h"

struct weight_mapping {
    void *data; /* read-only, and aligned and padded as by memory_allocate() */
    size_t bytes;
    atomic_bool resident; /* weight_cache_trim() leaves it alone */
    LIST_ENTRY(weight_mapping) entry;
};

struct weight_cache {
    char folder[PATH_MAX];
    size_t max_bytes;
    atomic_bool warned;

    pthread_mutex_t lock; /* guards the rest */
    size_t allowance;     /* what may be written before the folder is measured again */
    size_t mapping_count;
    LIST_HEAD(, weight_mapping) mappings;
};

/* The files lie in a subfolder of `state_folder`. They take at most `max_bytes`, and leave most of
 * the disk's free space to others. With 0, the bound follows from the disk's size. Those unused for
 * longest make room for new ones. */
void weight_cache_init(struct weight_cache *cache, const char *state_folder, size_t max_bytes);

/* Both give NULL if there is no sound file. */
struct weight_mapping *weight_cache_find(struct weight_cache *cache, const struct digest *key);
struct weight_mapping *weight_cache_add(struct weight_cache *cache, const struct digest *key,
                                        const void *data, size_t bytes);

void weight_cache_unmap(struct weight_cache *cache, struct weight_mapping *mapping);

/* After a write to the same disk has failed: removes all unused files if little space is left. */
void weight_cache_yield_space(struct weight_cache *cache);

/* Hands the pages of mappings back to the page cache. They return when they are next read. */
void weight_cache_trim(struct weight_cache *cache);

#endif
