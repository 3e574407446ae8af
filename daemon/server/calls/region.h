/* Memory shared with the workers, and handed out in slots.
 *
 * A region is a sparse file of sealed size, so only touched pages cost anything. The lowest gap
 * that fits is always taken, which keeps steady traffic on the same warm pages. Free pages go back
 * to the system a chunk at a time, since a large reply's would stall the loop for many
 * milliseconds. */
#ifndef SERVER_CALLS_REGION_H
#define SERVER_CALLS_REGION_H

#include <opd/types.h>
#include <sys/queue.h>

enum {
    REGION_PAGE = 4096,
    REGION_CHUNK = 2 << 20,
    REGION_KEPT = 8 << 20, /* the most that region_trim() spares */
    REGION_WARM = 64 << 20,
};

struct slot {
    char *data;
    size_t offset;
    size_t size; /* whole pages */
    struct region *region;
    size_t *payer; /* a count of bytes that includes this slot's, or NULL */
    TAILQ_ENTRY(slot) link;
};

struct region {
    int descriptor;
    int worker_descriptor;
    char *base;
    size_t size;
    size_t used;
    size_t warm; /* free pages below this offset stay until region_trim(); the owner may lower it */

    uint64_t *dirty;                   /* a bit for each chunk whose free pages are to go back */
    size_t dirty_end;                  /* past the last such chunk */
    bool untrimmed;                    /* a slot above REGION_KEPT was freed; the owner clears it */
    TAILQ_HEAD(slot_list, slot) slots; /* by offset */
};

/* On failure there is nothing to finish. */
opd_status region_init(struct region *region, const char *name, size_t size, bool workers_write,
                       opd_error *error);

/* All slots must be free. A zeroed region may be finished too. */
void region_fini(struct region *region);

/* Marks the free pages above REGION_KEPT, or above `warm` if that is lower, to go back. */
void region_trim(struct region *region);

/* Gives back the free pages of one marked chunk. False if there is none. */
bool region_sweep(struct region *region);

/* The memory that it has, or will have once its slots are written, free pages included. */
size_t region_footprint(const struct region *region);

/* Parts a payer from all its slots. */
void region_forgive(struct region *region, size_t *payer);

/* What a slot of this size adds to `used`. */
size_t slot_cost(size_t size);

/* NULL if no gap fits. The contents are left from earlier use. */
struct slot *slot_new(struct region *region, size_t size);
void slot_charge(struct slot *slot, size_t *payer); /* takes NULL for either */
void slot_shrink(struct slot *slot, size_t size);
void slot_free(struct slot *slot); /* takes NULL */

#endif
