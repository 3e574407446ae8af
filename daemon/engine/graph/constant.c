#include "daemon/engine/constant.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/memory.h"

struct store *store_new(int fd)
{
    struct stat facts;
    struct store *store = fstat(fd, &facts) == 0 ? malloc(sizeof *store) : NULL;

    if (!store) {
        (void)close(fd);
        return NULL;
    }
    *store = (struct store){.fd = fd, .references = 1, .size = (uint64_t)facts.st_size};
    return store;
}

void store_release(struct store *store)
{
    if (store && --store->references == 0) {
        (void)close(store->fd);
        free(store);
    }
}

static struct constant *new_empty(size_t bytes)
{
    static atomic_uint_fast64_t serials;
    struct constant *constant = malloc(sizeof *constant);

    if (constant) {
        *constant = (struct constant){.references = 1, .serial = ++serials, .bytes = bytes};
    }
    return constant;
}

struct constant *constant_new(size_t bytes)
{
    struct constant *constant = new_empty(bytes);

    if (!constant) {
        return NULL;
    }
    constant->data = memory_allocate(bytes);
    if (!constant->data) {
        free(constant);
        return NULL;
    }
    return constant;
}

struct constant *constant_new_stored(struct store *store, uint64_t offset, size_t bytes)
{
    struct constant *constant = new_empty(bytes);

    if (constant) {
        store->references++;
        constant->store = store;
        constant->offset = offset;
    }
    return constant;
}

struct constant *constant_retain(struct constant *constant)
{
    constant->references++;
    return constant;
}

void constant_release(struct constant *constant)
{
    if (constant && --constant->references == 0) {
        constant_release(constant->wide);
        store_release(constant->store);
        memory_free(constant->data);
        free(constant);
    }
}

/* Returns 0 or an errno. */
static int transfer(int fd, char *data, size_t bytes, uint64_t offset, bool writing)
{
    while (bytes > 0) {
        ssize_t done = writing ? pwrite(fd, data, bytes, (off_t)offset)
                               : pread(fd, data, bytes, (off_t)offset);

        if (done < 0 && errno == EINTR) {
            continue;
        }
        if (done <= 0) {
            return done < 0 ? errno : ENODATA;
        }
        data += done;
        bytes -= (size_t)done;
        offset += (uint64_t)done;
    }
    return 0;
}

opd_status constant_pin(struct constant *constant, opd_error *error)
{
    if (!constant->data) {
        char *data = memory_allocate(constant->bytes);
        if (!data) {
            return FAIL_NO_MEMORY(error);
        }
        int problem = transfer(constant->store->fd, data, constant->bytes, constant->offset, false);
        if (problem) {
            memory_free(data);
            return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot read the model's weights: %s",
                            strerror(problem));
        }
        constant->data = data;
    }
    constant->pins++;
    return OPD_OK;
}

void constant_unpin(struct constant *constant)
{
    if (--constant->pins == 0 && constant->store) {
        memory_free(constant->data);
        constant->data = NULL;
    }
}

void constant_spill(struct constant *constant, struct store *store)
{
    if (!store || constant->store || constant->pins > 0 ||
        transfer(store->fd, constant->data, constant->bytes, store->size, true) != 0) {
        return;
    }
    store->references++;
    constant->store = store;
    constant->offset = store->size;
    store->size += constant->bytes;
    memory_free(constant->data);
    constant->data = NULL;
}
