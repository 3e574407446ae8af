/* Works in blocks that fit the first cache. Where a side is not dense in the order of the
 * destination, the ordinary copy takes its block through a buffer. */
#include "daemon/engine/graph/cast.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/engine/graph/layout.h"
#include "proto/tensor/copy.h"

enum {
    BLOCK = 4096, /* elements */
    LANES = 8
};

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define BELOW(a, b) ((words)((integers)(a) < (b)))
#define SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

/* The vectors go by pointer, since their calling convention differs with the instruction set. */
INLINE void narrow_to_bfloat16(words *x)
{
    words number = BELOW(*x & 0x7fffffff, 0x7f800001);

    *x = SELECT(number, *x + 0x7fff + (*x >> 16 & 1), *x | 0x400000) >> 16;
}

/* Adding one half leaves a subnormal's rounded bits at the low end of the sum. */
INLINE void narrow_to_float16(words *x)
{
    words size = *x & 0x7fffffff;
    words subnormal = (words)((floats)size + 0.5F) - 0x3f000000;
    words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    words beyond = SELECT(BELOW(size, 0x7f800001), 0x7c00, 0x7e00);
    words within = SELECT(BELOW(size, (127 - 14) << 23), subnormal, normal);

    *x = SELECT(BELOW(size, (127 + 16) << 23), within, beyond) | (*x >> 16 & 0x8000);
}

INLINE void widen_float16(words *x)
{
    words size = *x & 0x7fff;
    words subnormal = (words)(__builtin_convertvector((integers)size, floats) * 0x1p-24F);
    words bias = SELECT(BELOW(size, 0x7c00), (127 - 15) << 23, (255 - 31) << 23);

    *x = SELECT(BELOW(size, 0x400), subnormal, (size << 13) + bias) | (*x & 0x8000) << 16;
}

INLINE void convert_lanes(char *to, opd_dtype to_dtype, const char *from, opd_dtype from_dtype,
                          size_t count)
{
    halves narrow = {0};
    words wide = {0};

    if (from_dtype == OPD_FLOAT32) {
        memcpy(&wide, from, 4 * count);
        if (to_dtype == OPD_FLOAT16) {
            narrow_to_float16(&wide);
        } else {
            narrow_to_bfloat16(&wide);
        }
        narrow = __builtin_convertvector(wide, halves);
        memcpy(to, &narrow, 2 * count);
        return;
    }
    memcpy(&narrow, from, 2 * count);
    wide = __builtin_convertvector(narrow, words);
    if (from_dtype == OPD_FLOAT16) {
        widen_float16(&wide);
    } else {
        wide <<= 16;
    }
    memcpy(to, &wide, 4 * count);
}

INLINE void convert_row(char *to, opd_dtype to_dtype, const char *from, opd_dtype from_dtype,
                        size_t count)
{
    size_t to_step = LANES * opd_dtype_size(to_dtype);
    size_t from_step = LANES * opd_dtype_size(from_dtype);

    for (; count >= LANES; count -= LANES, to += to_step, from += from_step) {
        convert_lanes(to, to_dtype, from, from_dtype, LANES);
    }
    convert_lanes(to, to_dtype, from, from_dtype, count);
}

INLINE void convert_dense(const opd_tensor *to, const opd_tensor *from)
{
    size_t count = (size_t)opd_shape_count(to->rank, to->shape);

    if (to->dtype == OPD_FLOAT16) {
        convert_row(to->data, OPD_FLOAT16, from->data, OPD_FLOAT32, count);
    } else if (to->dtype == OPD_BFLOAT16) {
        convert_row(to->data, OPD_BFLOAT16, from->data, OPD_FLOAT32, count);
    } else if (from->dtype == OPD_FLOAT16) {
        convert_row(to->data, OPD_FLOAT32, from->data, OPD_FLOAT16, count);
    } else {
        convert_row(to->data, OPD_FLOAT32, from->data, OPD_BFLOAT16, count);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void convert_avx2(const opd_tensor *to,
                                                         const opd_tensor *from)
{
    convert_dense(to, from);
}
#endif

static void convert(const opd_tensor *to, const opd_tensor *from)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        convert_avx2(to, from);
        return;
    }
#endif
    convert_dense(to, from);
}

/* ---- Blocks ---- */

static void append_axis(struct cast *cast, int64_t size, int64_t to, int64_t from)
{
    int axis = cast->to.rank;

    if (axis > 0 && cast->to.strides[axis - 1] == size * to &&
        cast->from.strides[axis - 1] == size * from) {
        size *= cast->to.shape[--axis];
    }
    cast->to.shape[axis] = cast->from.shape[axis] = size;
    cast->to.strides[axis] = to;
    cast->from.strides[axis] = from;
    cast->to.rank = cast->from.rank = axis + 1;
}

void cast_init(struct cast *cast, const opd_tensor *to, const opd_tensor *from)
{
    struct order order =
        order_of_strides(to->rank, to->shape, to->strides, order_contiguous(to->rank));
    int64_t inner = 1;

    *cast = (struct cast){.to.dtype = to->dtype, .from.dtype = from->dtype};
    for (const uint8_t *axis = order.axes; axis < order.axes + to->rank; axis++) {
        if (to->shape[*axis] > 1) {
            append_axis(cast, to->shape[*axis], to->strides[*axis], from->strides[*axis]);
        }
    }
    if (cast->to.rank == 0) {
        append_axis(cast, 1, 1, 1);
    }
    for (cast->cut = cast->to.rank - 1; cast->cut > 0 && cast->to.shape[cast->cut] <= BLOCK / inner;
         cast->cut--) {
        inner *= cast->to.shape[cast->cut];
    }
    cast->chunk = BLOCK / inner;
    cast->blocks = opd_shape_count(cast->cut, cast->to.shape) *
                   ((cast->to.shape[cast->cut] - 1) / cast->chunk + 1);
}

static opd_tensor block_of(const struct cast *cast, const opd_tensor *whole, const void *data,
                           int64_t index)
{
    int64_t size = whole->shape[cast->cut];
    int64_t chunks = (size - 1) / cast->chunk + 1;
    int64_t start = index % chunks * cast->chunk;
    int64_t offset = start * whole->strides[cast->cut];
    opd_tensor block = *whole;

    index /= chunks;
    for (int axis = cast->cut; axis-- > 0; index /= whole->shape[axis]) {
        offset += index % whole->shape[axis] * whole->strides[axis];
        block.shape[axis] = 1;
    }
    block.shape[cast->cut] = size - start < cast->chunk ? size - start : cast->chunk;
    block.data = (char *)data + offset * (int64_t)opd_dtype_size(whole->dtype);
    return block;
}

/* The block itself if it is dense, and else its like in the buffer. */
static opd_tensor dense_block(const opd_tensor *block, void *buffer)
{
    opd_tensor dense = *block;

    if (!opd_tensor_is_dense(block, OPD_CONTIGUOUS)) {
        tensor_set_format(&dense, OPD_CONTIGUOUS);
        dense.data = buffer;
    }
    return dense;
}

static void copy_unless_same(const opd_tensor *to, const opd_tensor *from)
{
    struct copy copy;

    if (to->data != from->data) {
        copy_init(&copy, to, from);
        copy_run(&copy, to->data, from->data, 0, 1);
    }
}

void cast_run(const struct cast *cast, void *to_data, const void *from_data, size_t part,
              size_t parts)
{
    float before[BLOCK];
    float after[BLOCK];
    int64_t end = cast->blocks * (int64_t)(part + 1) / (int64_t)parts;

    for (int64_t index = cast->blocks * (int64_t)part / (int64_t)parts; index < end; index++) {
        opd_tensor from = block_of(cast, &cast->from, from_data, index);
        opd_tensor to = block_of(cast, &cast->to, to_data, index);
        opd_tensor dense_from = dense_block(&from, before);
        opd_tensor dense_to = dense_block(&to, after);

        copy_unless_same(&dense_from, &from);
        convert(&dense_to, &dense_from);
        copy_unless_same(&to, &dense_to);
    }
}
