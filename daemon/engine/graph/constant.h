/* The elements of a constant tensor, contiguous. Large ones stay in a file, and are in memory only
 * while pinned, so a model's unpacked weights cost nothing once they are packed.
 *
 * Constants and stores are counted references, guarded by the lock of their model. */
#ifndef ENGINE_GRAPH_CONSTANT_H
#define ENGINE_GRAPH_CONSTANT_H

#include <opd/plugin.h>

#include "daemon/registry/digest.h"

/* An open file whose contents never change, except by appending. */
struct store {
    int fd;
    size_t references;
    uint64_t size;
    bool grows;           /* constants have been spilled to it */
    struct digest digest; /* once someone has asked for it */
};

struct constant {
    size_t references;
    uint64_t serial; /* never reused, so it can key a packing */
    size_t bytes;
    void *data; /* NULL unless it is pinned or always in memory */
    size_t pins;
    struct store *store; /* or NULL */
    uint64_t offset;
    struct constant *wide; /* of half floats: the same in float32, once someone has made it */
    struct digest digest;  /* once someone has asked for it */

    /* Of a scaled or a quantised one. */
    struct constant *source;
    struct constant *factors;
    opd_quantization quantization; /* its arrays lie in `factors`; the count is 0 if it is scaled */
};

/* Takes the descriptor, even on failure. NULL: out of memory, or the file has no size. */
struct store *store_new(int fd);
void store_release(struct store *store);

/* In memory, with `data` for the caller to fill. NULL: out of memory. */
struct constant *constant_new(size_t bytes);

/* A range of the store, at any alignment, which the caller has checked. */
struct constant *constant_new_stored(struct store *store, uint64_t offset, size_t bytes);

/* The floats of `source`, in as many equal runs as `factors` has doubles, each times its factor.
 * They are computed only while pinned. Takes the reference to `factors`, which may be NULL. */
struct constant *constant_new_scaled(struct constant *source, struct constant *factors);

/* The floats that the int8 elements of `integers` stand for, computed only while pinned. The caller
 * sets each of the `count` channels. */
struct constant *constant_new_quantized(struct constant *integers, int64_t count, int64_t inner);
void constant_set_channel(struct constant *constant, int64_t channel, float scale,
                          int8_t zero_point);

struct constant *constant_retain(struct constant *constant);
void constant_release(struct constant *constant);

/* `data` is valid from a successful pin to its unpin. */
opd_status constant_pin(struct constant *constant, opd_error *error);
void constant_unpin(struct constant *constant);

/* Constants with the same digest have the same bytes, in any process. False if it cannot be read.
 */
bool constant_digest(struct constant *constant, struct digest *digest);

/* Moves an unpinned constant from memory to the end of a store. It stays where it is if that
 * fails, as on a full disk. */
void constant_spill(struct constant *constant, struct store *store);

#endif
