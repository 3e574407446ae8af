/* Tensors as awkward as a signature allows, in memory between two guard pages. */
#ifndef CHECK_GUARDED_BUFFER_H
#define CHECK_GUARDED_BUFFER_H

#include "daemon/check/random.h"
#include "daemon/engine/graph/layout.h"

/* What all memory but the inputs' elements is filled with: NaN in every float type, and then a huge
 * number, which a maximum that skips NaN would not miss. */
#define FILL_NAN 0xff
#define FILL_HUGE 0x7b

struct guarded_buffer {
    struct mapping *mapping; /* NULL for a zeroed buffer */
    unsigned char *start;
    size_t bytes; /* OPD_PADDING included */
    int fill;
};

/* With FILL_NAN the padding touches the guard page after it, and else the first byte touches the
 * one before it. Returns room for `bytes`. */
void *buffer_init(struct guarded_buffer *buffer, size_t bytes, size_t alignment, int fill);

/* The same for a tensor with its strides, whose data it sets. */
void buffer_init_tensor(struct guarded_buffer *buffer, opd_tensor *tensor, int fill);

/* Wipes the memory. */
void buffer_fini(struct guarded_buffer *buffer);

/* Wipes a tensor's elements. */
void buffer_wipe(const struct guarded_buffer *buffer, const opd_tensor *tensor);

/* Whether all from `offset` on still has the fill. */
bool buffer_is_clean(const struct guarded_buffer *buffer, size_t offset);

/* Whether the address is in a guard page. A signal handler may ask. */
bool buffers_in_guard_page(const void *address);

/* Often contiguous or channels-last. */
struct order random_order(struct random *random, int rank);

/* Strides that meet the need. With `any_strides`, those of a strided operand have any order, gaps
 * and signs, and may be zero on the axes in `repeats`. */
void random_strides(struct random *random, struct need need, const opd_value *value,
                    bool any_strides, uint32_t repeats, int64_t *strides);

/* A plain copy between any strides. */
void copy_elements(const opd_tensor *to, const opd_tensor *from);

#endif
