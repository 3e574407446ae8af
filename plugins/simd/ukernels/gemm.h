/* The microkernels of product.h. Each keeps a tile of sums in registers from start to finish. */
#ifndef SIMD_TILE_H
#define SIMD_TILE_H

#include "plugins/simd/product.h"

#define LINE 64     /* bytes of a cache line */
#define TILE_STEP 4 /* rows of a panel per turn of the inner loop */
#define STREAMS 2
#define PREFETCHES (PANEL > 32 ? 4 : 1) /* per turn and stream */

/* Memory that the microkernel fetches into L2 while it works, `step` bytes at a time. */
struct stream {
    uintptr_t next;
    uintptr_t step;
};

/* One call of a microkernel: `repeats` times a few rows, by as many columns as there are
 * whole panels for, or else by one tile's. */
struct tile {
    int64_t repeats;
    int64_t table_step; /* these two take a row to the next */
    int64_t shift_step;
    int64_t lead; /* unless 0, the last stream starts this many bytes after each repeat's input */
    const void *const *table;
    int64_t table_pitch;
    int64_t shift;
    int64_t taps;
    int64_t depth;
    const float *weights; /* each panel starts where the one before ends */
    const float *start;   /* the sums so far; with a pitch, for one repeat only */
    int64_t start_pitch;
    int64_t start_step; /* from tile to tile, along the rows */
    int64_t columns;
    struct target target;
    float low;
    float high;
    bool has_low;
    bool has_high;
    struct stream streams[STREAMS];
    const void *inputs[TILE_ROWS]; /* the table, for a product that has none */
};

/* By rows and vectors, each less one. */
#define tile_kernels LEVEL(tile_kernels)
extern void (*const tile_kernels[TILE_ROWS][2 * TILE_VECTORS])(struct tile *tile);

#endif
