#include "daemon/server/calls/region.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/size.h"

/* A write seal would also forbid punching holes, so workers get a descriptor opened for reading. */
static int reopen_for_reading(int descriptor)
{
    char path[32];

    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return fchmod(descriptor, 0400) == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

opd_status region_init(struct region *region, const char *name, size_t size, bool workers_write,
                       opd_error *error)
{
    int descriptor = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    int for_workers = -1;
    void *base = MAP_FAILED;

    size = slot_cost(size);
    uint64_t *dirty = calloc(size / REGION_CHUNK / 64 + 1, sizeof *dirty);
    if (dirty && descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        for_workers =
            workers_write ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : reopen_for_reading(descriptor);
    }
    if (for_workers >= 0) {
        base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor, 0);
    }
    if (base == MAP_FAILED) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot reserve %zu bytes of shared memory: %s", size,
                      strerror(errno));
        if (for_workers >= 0) {
            (void)close(for_workers);
        }
        if (descriptor >= 0) {
            (void)close(descriptor);
        }
        free(dirty);
        return OPD_UNAVAILABLE;
    }
    /* A core dump would fill every hole. */
    (void)madvise(base, size, MADV_DONTDUMP);
    *region = (struct region){
        .descriptor = descriptor,
        .worker_descriptor = for_workers,
        .base = base,
        .size = size,
        .warm = REGION_WARM,
        .dirty = dirty,
    };
    TAILQ_INIT(&region->slots);
    return OPD_OK;
}

void region_fini(struct region *region)
{
    assert(region->used == 0);
    if (region->base) {
        (void)munmap(region->base, region->size);
        (void)close(region->worker_descriptor);
        (void)close(region->descriptor);
        free(region->dirty);
        region->base = NULL;
    }
}

static uint64_t chunk_bit(size_t chunk)
{
    return (uint64_t)1 << chunk % 64;
}

static void mark(struct region *region, size_t start, size_t end)
{
    for (size_t chunk = start / REGION_CHUNK; start < end && chunk * REGION_CHUNK < end; chunk++) {
        region->dirty[chunk / 64] |= chunk_bit(chunk);
        region->dirty_end = size_max(region->dirty_end, chunk + 1);
    }
}

void region_trim(struct region *region)
{
    /* Whatever was freed above `warm` is marked already. */
    mark(region, REGION_KEPT, size_min(region->warm, region->size));
}

static void punch(const struct region *region, size_t start, size_t end)
{
    if (start < end) {
        (void)fallocate(region->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                        (off_t)start, (off_t)(end - start));
    }
}

/* From the top, since the lowest pages are the first to be used again. */
bool region_sweep(struct region *region)
{
    size_t chunk;

    do {
        if (region->dirty_end == 0) {
            return false;
        }
        chunk = --region->dirty_end;
    } while (!(region->dirty[chunk / 64] & chunk_bit(chunk)));
    region->dirty[chunk / 64] &= ~chunk_bit(chunk);

    size_t start = chunk * REGION_CHUNK;
    size_t end = size_min(start + REGION_CHUNK, region->size);
    for (const struct slot *slot = TAILQ_FIRST(&region->slots); slot && slot->offset < end;
         slot = TAILQ_NEXT(slot, link)) {
        punch(region, start, slot->offset);
        start = size_max(start, slot->offset + slot->size);
    }
    punch(region, start, end);
    return true;
}

size_t region_footprint(const struct region *region)
{
    struct stat status = {0};

    (void)fstat(region->descriptor, &status);
    return size_max((size_t)status.st_blocks * S_BLKSIZE, region->used);
}

size_t slot_cost(size_t size)
{
    return size_align(size_max(size, 1), REGION_PAGE);
}

struct slot *slot_new(struct region *region, size_t size)
{
    struct slot *next = TAILQ_FIRST(&region->slots);
    size_t offset = 0;

    size = slot_cost(size);
    for (; next && next->offset - offset < size; next = TAILQ_NEXT(next, link)) {
        offset = next->offset + next->size;
    }
    /* The last page stays free, so that a kernel may read a little past any slot. */
    if (size_add(offset, size) >= region->size) {
        return NULL;
    }
    struct slot *slot = malloc(sizeof *slot);
    if (!slot) {
        return NULL;
    }
    *slot = (struct slot){
        .data = region->base + offset,
        .offset = offset,
        .size = size,
        .region = region,
    };
    if (next) {
        TAILQ_INSERT_BEFORE(next, slot, link);
    } else {
        TAILQ_INSERT_TAIL(&region->slots, slot, link);
    }
    region->used += size;
    return slot;
}

void slot_charge(struct slot *slot, size_t *payer)
{
    if (!slot) {
        return;
    }
    if (slot->payer) {
        *slot->payer -= slot->size;
    }
    slot->payer = payer;
    if (payer) {
        *payer += slot->size;
    }
}

void region_forgive(struct region *region, size_t *payer)
{
    for (struct slot *slot = TAILQ_FIRST(&region->slots); slot && *payer > 0;
         slot = TAILQ_NEXT(slot, link)) {
        if (slot->payer == payer) {
            slot_charge(slot, NULL);
        }
    }
}

static void cut(struct slot *slot, size_t size)
{
    struct region *region = slot->region;
    size_t end = slot->offset + slot->size;

    mark(region, size_max(slot->offset + size, region->warm), end);
    region->untrimmed |= end > REGION_KEPT;
    if (slot->payer) {
        *slot->payer -= slot->size - size;
    }
    region->used -= slot->size - size;
    slot->size = size;
}

void slot_shrink(struct slot *slot, size_t size)
{
    cut(slot, size_min(slot_cost(size), slot->size));
}

void slot_free(struct slot *slot)
{
    if (slot) {
        cut(slot, 0);
        TAILQ_REMOVE(&slot->region->slots, slot, link);
        free(slot);
    }
}
