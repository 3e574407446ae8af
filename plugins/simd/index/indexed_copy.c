#include "plugins/simd/index/indexed_copy.h"

#include "plugins/common/arguments.h"

#define CHUNK 4096         /* elements of a run, at most, in one item */
#define LARGEST_STEP 65536 /* elements of a run and its repeats */
#define SHARED_STEP 64     /* elements, from which it pays for each thread to read every index */
#define SHORT_RUN 8        /* elements that are not worth a call of memcpy */
#define CHECKPOINT 262144  /* elements between two, within one item */
#define COST_PER_BYTE 0.2
#define CALL_COST 200.0

struct operands {
    char *plain;
    char *indexed;
    const void *indices;
    bool wide; /* the indices are int64 */
    const int64_t *sizes;
    const int64_t *strides;
    int64_t remainder;
};

INLINE int64_t index_at(const void *indices, bool wide, int64_t offset)
{
    return wide ? ((const int64_t *)indices)[offset] : ((const int32_t *)indices)[offset];
}

INLINE void combine(enum combination combination, size_t size, char *to, const char *from)
{
    if (combination == COMBINE_REPLACE) {
        memcpy(to, from, size);
        return;
    }
    float x = *(const float *)to;
    float y = *(const float *)from;

    *(float *)to = combination == COMBINE_ADD                                       ? x + y
                   : combination == COMBINE_MULTIPLY                                ? x * y
                   : isnan(x) || (combination == COMBINE_MAXIMUM ? x >= y : x <= y) ? x
                                                                                    : y;
}

/* `count` steps of the innermost of the loops, each with `length` elements of a run. */
INLINE void copy_steps(enum combination combination, int64_t size, const struct indexed_copy *copy,
                       const struct operands *at, int64_t count, int64_t length)
{
    const struct operands operands = *at; /* copies, so that stores cannot alias them */
    const struct loop step = copy->loops.of[0];
    const struct loop repeat = copy->repeat;
    const bool scatters = copy->scatters;
    const int64_t divisor = scatters ? copy->work.items : 1;
    const int tuple = copy->tuple;
    const int64_t tuple_stride = copy->tuple_stride;
    const int64_t to_step = copy->run.strides[scatters] * size;
    const int64_t from_step = copy->run.strides[!scatters] * size;
    const bool at_once = combination == COMBINE_REPLACE && to_step == size && from_step == size &&
                         length > SHORT_RUN;

    for (int64_t i = 0; i < count; i++) {
        char *plain = operands.plain + i * step.strides[PLAIN_SIDE] * size;
        char *indexed = operands.indexed + i * step.strides[INDEXED_SIDE] * size;
        int64_t total = 0;

        for (int axis = 0; axis < tuple; axis++) {
            int64_t index = index_at(operands.indices, operands.wide,
                                     i * step.strides[INDICES] + axis * tuple_stride);

            index += index < 0 ? operands.sizes[axis] : 0;
            indexed += index * operands.strides[axis] * size;
            total += index;
        }
        if (divisor > 1 && total % divisor != operands.remainder) {
            continue;
        }
        for (int64_t j = 0; j < repeat.size; j++) {
            char *to = (scatters ? indexed : plain) + j * repeat.strides[scatters] * size;
            const char *from = (scatters ? plain : indexed) + j * repeat.strides[!scatters] * size;

            if (at_once) {
                memcpy(to, from, (size_t)(length * size));
                continue;
            }
            for (int64_t k = 0; k < length; k++) {
                combine(combination, (size_t)size, to + k * to_step, from + k * from_step);
            }
        }
    }
}

static void copy_steps_of(int64_t size, const struct indexed_copy *copy, const struct operands *at,
                          int64_t count, int64_t length)
{
    if (copy->combination != COMBINE_REPLACE) {
        copy_steps(copy->combination, sizeof(float), copy, at, count, length);
    } else if (size == 1) {
        copy_steps(COMBINE_REPLACE, 1, copy, at, count, length);
    } else if (size == 2) {
        copy_steps(COMBINE_REPLACE, 2, copy, at, count, length);
    } else if (size == 4) {
        copy_steps(COMBINE_REPLACE, 4, copy, at, count, length);
    } else {
        copy_steps(COMBINE_REPLACE, 8, copy, at, count, length);
    }
}

/* For a range of the loops' iterations. `part` counts chunks, and above those remainders. */
static void copy_range(const opd_call *call, const struct indexed_copy *copy, int64_t part,
                       int64_t first, int64_t end)
{
    const opd_tensor *plain = copy->scatters ? call->inputs[2] : call->outputs[0];
    const opd_tensor *indexed = copy->scatters ? call->outputs[0] : call->inputs[0];
    const opd_tensor *indices = copy->tuple > 0 ? call->inputs[1] : NULL;
    int64_t size = (int64_t)opd_dtype_size(plain->dtype);
    int64_t chunk = part % copy->chunks;
    int64_t start = part_start(copy->run.size, copy->chunks, chunk);
    int64_t length = part_start(copy->run.size, copy->chunks, chunk + 1) - start;
    struct operands at = {.wide = indices && indices->dtype == OPD_INT64,
                          .sizes = indexed->shape + copy->first_axis,
                          .strides = indexed->strides + copy->first_axis,
                          .remainder = part / copy->chunks};

    for (int64_t count; first < end; first += count) {
        int64_t offsets[LOOPS_TENSORS];

        count = least(end - first, copy->loops.of[0].size - first % copy->loops.of[0].size);
        loops_locate(&copy->loops, 0, first, offsets);
        at.plain = (char *)plain->data +
                   (offsets[PLAIN_SIDE] + start * copy->run.strides[PLAIN_SIDE]) * size;
        at.indexed = (char *)indexed->data +
                     (offsets[INDEXED_SIDE] + start * copy->run.strides[INDEXED_SIDE]) * size;
        at.indices = indices ? (char *)indices->data + offsets[INDICES] * (at.wide ? 8 : 4) : NULL;
        copy_steps_of(size, copy, &at, count, length);
    }
}

/* An item is one chunk of one iteration. */
static void gather(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct indexed_copy *copy = call->binding;

    (void)thread;
    if (copy->chunks == 1) {
        copy_range(call, copy, 0, first, end);
        return;
    }
    for (int64_t item = first; item < end; item++) {
        copy_range(call, copy, item % copy->chunks, item / copy->chunks, item / copy->chunks + 1);
    }
}

/* Two iterations may name the same place, so an item is all the places whose indices have one
 * remainder. */
static void scatter(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct indexed_copy *copy = call->binding;
    int64_t iterations = loops_iterations(&copy->loops, 0);
    int64_t piece = 1 + CHECKPOINT / (copy->run.size / copy->chunks * copy->repeat.size);

    (void)thread;
    for (int64_t item = first * copy->chunks; item < end * copy->chunks; item++) {
        for (int64_t i = 0; i < iterations && call->host->checkpoint(call->host); i += piece) {
            copy_range(call, copy, item, i, least(i + piece, iterations));
        }
    }
}

void indexed_copy_by_elements(struct indexed_copy *copy, const opd_tensor *plain,
                              const opd_tensor *indexed, const opd_tensor *indices)
{
    copy->tuple = 1;
    for (int axis = 0; axis < plain->rank; axis++) {
        int64_t stride = axis == copy->first_axis ? 0 : indexed->strides[axis];

        loops_add(&copy->loops,
                  (struct loop){plain->shape[axis],
                                {plain->strides[axis], stride, indices->strides[axis]}});
    }
}

void indexed_copy_by_tuples(struct indexed_copy *copy, const opd_tensor *plain,
                            const opd_tensor *indexed, const opd_tensor *indices)
{
    int last = indices->rank - 1;

    copy->tuple = (int)indices->shape[last];
    copy->tuple_stride = indices->strides[last];
    for (int axis = 0; axis < plain->rank; axis++) {
        struct loop loop = {plain->shape[axis], {plain->strides[axis]}};

        if (axis < last) {
            loop.strides[INDEXED_SIDE] = axis < copy->first_axis ? indexed->strides[axis] : 0;
            loop.strides[INDICES] = indices->strides[axis];
        } else {
            loop.strides[INDEXED_SIDE] = indexed->strides[axis - plain->rank + indexed->rank];
        }
        loops_add(&copy->loops, loop);
    }
}

/* Removes the innermost loop, if it is short enough and has one index but distinct places. */
static struct loop take_inner(struct indexed_copy *copy, int64_t longest)
{
    struct loops *loops = &copy->loops;
    struct loop inner = loops->of[0];

    if (inner.size > longest || inner.strides[INDICES] != 0 ||
        (copy->scatters && inner.strides[INDEXED_SIDE] == 0)) {
        return (struct loop){.size = 1};
    }
    memmove(loops->of, loops->of + 1, (size_t)(loops->count - 1) * sizeof inner);
    loops->of[loops->count - 1] = (struct loop){.size = 1};
    return inner;
}

void indexed_copy_finish(struct indexed_copy *copy, const opd_call *call)
{
    loops_finish(&copy->loops);
    copy->run = take_inner(copy, INT64_MAX);
    copy->repeat = take_inner(copy, LARGEST_STEP / most(copy->run.size, 1));
    copy->chunks = divide_up(copy->run.size, CHUNK);

    int64_t items = copy->repeat.size > 0 ? copy->chunks * loops_iterations(&copy->loops, 0) : 0;

    if (copy->scatters) {
        items = least(items,
                      copy->run.size * copy->repeat.size < SHARED_STEP ? 1 : call->host->threads);
    }
    copy->work = parallel_for_new(call, items, copy->scatters ? scatter : gather);
}

opd_status indexed_copy_bind(opd_call *call, struct indexed_copy *copy, opd_error *error)
{
    indexed_copy_finish(copy, call);
    return binding_new(call, copy, sizeof *copy, error);
}

static opd_status check_indices(const opd_call *call, const struct indexed_copy *copy, int place,
                                opd_error *error)
{
    const opd_tensor *indices = call->inputs[1];
    struct loops loops = {0};
    int64_t low = INT64_MAX;
    int64_t high = INT64_MIN;

    for (int axis = 0; axis < indices->rank - (copy->tuple > 1); axis++) {
        if (indices->strides[axis] != 0) {
            loops_add(&loops, (struct loop){indices->shape[axis], {indices->strides[axis]}});
        }
    }
    loops_finish(&loops);
    for (int64_t row = 0, rows = loops_iterations(&loops, 1), seen = 0; row < rows; row++) {
        int64_t offsets[LOOPS_TENSORS];

        loops_locate(&loops, 1, row, offsets);
        for (int64_t i = 0; i < loops.of[0].size; i++) {
            int64_t index =
                index_at(indices->data, indices->dtype == OPD_INT64,
                         offsets[0] + i * loops.of[0].strides[0] + place * copy->tuple_stride);

            low = least(low, index);
            high = most(high, index);
            if (++seen % CHECKPOINT == 0) {
                (void)call->host->checkpoint(call->host); /* it pauses, but must complete */
            }
        }
    }
    return check_index_range(low, high, copy->first_axis + place,
                             call->inputs[0]->shape[copy->first_axis + place], error);
}

opd_status indexed_copy_run(const opd_call *call, opd_error *error)
{
    const struct indexed_copy *copy = call->binding;

    if (copy->work.items == 0) {
        return OPD_OK;
    }
    for (int place = 0; place < copy->tuple; place++) {
        if (check_indices(call, copy, place, error)) {
            return OPD_INVALID_ARGUMENT;
        }
    }
    return parallel_for_run(call, error);
}

opd_status indexed_copy_supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *output = call->node->outputs[0];
    const opd_value *updates = node_input(call->node, 2);
    double count = (double)value_count(output) + (updates ? (double)value_count(updates) : 0);

    (void)error;
    estimate->cost = CALL_COST + COST_PER_BYTE * count * (double)opd_dtype_size(output->dtype);
    return OPD_OK;
}
