/* Reductions and global pools.
 *
 * A long reduction is cut into chunks whose length depends on the shape alone. So threads can share
 * one image by its rows, and rounding errors grow slowly. Where the axes lie apart in memory, each
 * iteration of the outer ones has chunks of its own. */
#include "plugins/simd/ukernels/reduce.h"
#include "plugins/common/arguments.h"
#include "plugins/simd/core/loops.h"
#include "plugins/simd/core/parallel_for.h"

#define BLOCK 4          /* vectors of columns at a time */
#define CHUNK_ROWS 256   /* of a reduction across rows */
#define CHUNK_ALONG 4096 /* of one along a row */
#define STRIP 512        /* columns in an item */

struct reduction {
    enum reduce_op op;
    bool mean;
    bool root;
};

enum {
    INPUT,
    OUTPUT
};

/* An item is one chunk of one strip of results. */
struct reduce {
    struct parallel_for work;
    struct reduction reduction;
    struct loops kept;
    struct loops reduced;
    int64_t length; /* of the innermost reduced loop, and its step in the input */
    int64_t step;
    int64_t parts;  /* of that loop */
    int64_t chunks; /* for one result */
    int64_t strip;  /* results, along the innermost of the kept loops */
    int64_t strips;
};

static uint32_t reduced_axes(const opd_node *node)
{
    uint32_t axes = 0;

    if (strncmp(node->op, "Global", 6) == 0) {
        return (OPD_BIT(node->inputs[0]->rank) - 1) & ~3U;
    }
    (void)reduce_axes(node, &axes, NULL);
    return axes;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *input = call->node->inputs[0];
    uint32_t axes = reduced_axes(call->node);
    bool pitched = call->signature->inputs[0].density == OPD_PITCHED;
    bool inside = false;
    double outer = 1; /* iterations of the reduced axes outside their innermost run */
    double length = 1;

    for (int place = 0; place < input->rank; place++) {
        int axis = call_axis_at(call, place);
        bool reduced = axes & OPD_BIT(axis);

        inside &= !(pitched && place == input->rank - 1); /* the gap parts two runs */
        if (input->shape[axis] > 1) {
            if (reduced && !inside) {
                outer *= length;
                length = 1;
            }
            length *= reduced ? (double)input->shape[axis] : 1;
            inside = reduced;
        }
    }
    if (value_count(input) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input is empty");
    }
    double count = (double)value_count(input);
    double run = input->rank ? (double)input->shape[call_axis_at(call, input->rank - 1)] : 1;
    double partial_results = outer > 1 ? count / length : 0;

    memory_bound_estimate(call, count * (1 + 2 * LANES / run) + partial_results * LANES, estimate);
    estimate->flops = count;
    return OPD_OK;
}

INLINE void reduce_block(enum reduce_op op, int vectors, float *to, bool narrow, const void *from,
                         int64_t rows, int64_t pitch)
{
    vec results[BLOCK];

    UNROLL
    for (int i = 0; i < vectors; i++) {
        results[i] = reduce_start(op);
    }
    for (int64_t row = 0; row < rows; row++) {
        UNROLL
        for (int i = 0; i < vectors; i++) {
            results[i] =
                reduce_step(op, results[i], vec_load_as(narrow, from, row * pitch + i * LANES));
        }
    }
    UNROLL
    for (int i = 0; i < vectors; i++) {
        vec_store(to + i * LANES, results[i]);
    }
}

/* Result i reduces from[i * spacing + j * step] for j below `length`. It writes whole vectors. */
INLINE void reduce_as(enum reduce_op op, float *to, bool narrow, const void *from, int64_t results,
                      int64_t spacing, int64_t length, int64_t step)
{
    const char *bytes = from;
    int64_t size = size_as(narrow);
    int64_t i = 0;

    if (spacing != 1 && step == 1) {
        for (; i < results; i++) {
            to[i] = reduce_row_as(op, narrow, bytes + i * spacing * size, length);
        }
    }
    for (; i + BLOCK * LANES <= results; i += BLOCK * LANES) {
        reduce_block(op, BLOCK, to + i, narrow, bytes + i * size, length, step);
    }
    for (; i + 2 * LANES <= results; i += 2 * LANES) {
        reduce_block(op, 2, to + i, narrow, bytes + i * size, length, step);
    }
    for (; i < results; i += LANES) {
        reduce_block(op, 1, to + i, narrow, bytes + i * size, length, step);
    }
}

static void reduce_strip(enum reduce_op op, float *to, bool narrow, const void *from,
                         int64_t results, int64_t spacing, int64_t length, int64_t step)
{
    if (op == REDUCE_SUM) {
        reduce_as(REDUCE_SUM, to, narrow, from, results, spacing, length, step);
    } else if (op == REDUCE_MAX) {
        reduce_as(REDUCE_MAX, to, narrow, from, results, spacing, length, step);
    } else if (op == REDUCE_MIN) {
        reduce_as(REDUCE_MIN, to, narrow, from, results, spacing, length, step);
    } else {
        reduce_as(REDUCE_SQUARES, to, narrow, from, results, spacing, length, step);
    }
}

/* Returns the number of results in the strip. */
static int64_t locate_strip(const struct reduce *reduce, int64_t strip,
                            int64_t offsets[LOOPS_TENSORS])
{
    const struct loop *inner = &reduce->kept.of[0];
    int64_t first = strip % reduce->strips * reduce->strip;

    loops_locate(&reduce->kept, 1, strip / reduce->strips, offsets);
    offsets[INPUT] += first * inner->strides[INPUT];
    offsets[OUTPUT] += first * inner->strides[OUTPUT];
    return least(reduce->strip, inner->size - first);
}

static void store_strip(const opd_call *call, int64_t offset, const float *results, int64_t count)
{
    const struct reduce *reduce = call->binding;
    bool narrow = is_narrow(call->outputs[0]);
    void *to = call->outputs[0]->data;
    float divisor = reduce->reduction.mean ? (float)loops_iterations(&reduce->reduced, 0) : 1;
    int64_t step = reduce->kept.of[0].strides[OUTPUT];

    for (int64_t i = 0; i < count; i += LANES) {
        vec x = vec_load_up_to(results + i, count - i) / divisor;

        x = reduce->reduction.root ? vec_sqrt(x) : x;
        if (step == 1) {
            vec_store_as(narrow, to, offset + i, x, count - i);
            continue;
        }
        for (int64_t lane = 0; lane < least(LANES, count - i); lane++) {
            int64_t at = offset + (i + lane) * step;

            if (narrow) {
                ((element *)to)[at] = element_from(x[lane]);
            } else {
                ((float *)to)[at] = x[lane];
            }
        }
    }
}

static void reduce_chunks(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct reduce *reduce = call->binding;
    float results[STRIP];

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t offsets[LOOPS_TENSORS];
        int64_t count = locate_strip(reduce, item / reduce->chunks, offsets);
        int64_t start = part_start(reduce->length, reduce->parts, item % reduce->parts);
        int64_t stop = part_start(reduce->length, reduce->parts, item % reduce->parts + 1);
        int64_t outer[LOOPS_TENSORS];

        loops_locate(&reduce->reduced, 1, item % reduce->chunks / reduce->parts, outer);
        const element *from =
            (const element *)call->inputs[0]->data + offsets[INPUT] + outer[INPUT];

        reduce_strip(reduce->reduction.op, results, BFLOAT16, from + start * reduce->step, count,
                     reduce->kept.of[0].strides[INPUT], stop - start, reduce->step);
        if (reduce->chunks == 1) {
            store_strip(call, offsets[OUTPUT], results, count);
        } else {
            memcpy((float *)call->workspace + item * reduce->strip, results, count * sizeof(float));
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct reduce *reduce = call->binding;
    float results[STRIP];

    (void)error;
    parallel_for_execute(call, &reduce->work);
    for (int64_t item = 0; reduce->chunks > 1 && item < reduce->work.items;
         item += reduce->chunks) {
        int64_t offsets[LOOPS_TENSORS];
        int64_t count = locate_strip(reduce, item / reduce->chunks, offsets);

        reduce_strip(reduce_op_of_parts(reduce->reduction.op), results, false,
                     (float *)call->workspace + item * reduce->strip, count, reduce->strip > 1,
                     reduce->chunks, reduce->strip);
        store_strip(call, offsets[OUTPUT], results, count);
    }
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *output = call->outputs[0];
    struct reduce reduce = {.reduction = *(const struct reduction *)call->kernel->data};
    uint32_t axes = reduced_axes(call->node);

    for (int axis = 0, output_axis = 0; axis < input->rank; axis++) {
        struct loop loop = {input->shape[axis], {input->strides[axis]}};
        bool kept = !(axes & OPD_BIT(axis));

        loop.strides[OUTPUT] = kept ? output->strides[output_axis] : 0;
        output_axis += kept || output->rank == input->rank;
        loops_add(kept ? &reduce.kept : &reduce.reduced, loop);
    }
    loops_finish(&reduce.kept);
    loops_finish(&reduce.reduced);
    reduce.length = reduce.reduced.of[0].size;
    reduce.step = reduce.length > 1 ? reduce.reduced.of[0].strides[INPUT] : 1;

    const struct loop *inner = &reduce.kept.of[0];
    bool across = inner->strides[INPUT] == 1;
    int64_t widest = across ? STRIP : reduce.step == 1 ? CHUNK_ALONG / reduce.length : 1;

    reduce.parts = divide_up(reduce.length, reduce.step == 1 ? CHUNK_ALONG : CHUNK_ROWS);
    reduce.chunks = reduce.parts * loops_iterations(&reduce.reduced, 1);
    reduce.strip = within(widest, 1, least(STRIP, inner->size));
    reduce.strips = divide_up(inner->size, reduce.strip);
    reduce.work = parallel_for_new(
        call, loops_iterations(&reduce.kept, 1) * reduce.strips * reduce.chunks, reduce_chunks);
    if (reduce.chunks > 1) {
        call->workspace_bytes = reduce.work.items * reduce.strip * sizeof(float);
    }
    return binding_new(call, &reduce, sizeof reduce, error);
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS, ANY_VIEW), OUTPUTS(EITHER_PIXELS)},
    {INPUTS(DENSE_PIXELS, ANY_VIEW), OUTPUTS(EITHER(.density = OPD_PITCHED))},
    {INPUTS(DENSE, ANY_VIEW), OUTPUTS(EITHER(.density = OPD_PITCHED))},
};

#define REDUCE(op_name, ...)                                                                       \
    {                                                                                              \
        PARALLEL_KERNEL(WITH_DTYPE("reduce"), op_name), SIGNATURES(signatures),                    \
            .data = &(const struct reduction){__VA_ARGS__}, .supports = supports, .bind = bind,    \
            .run = run                                                                             \
    }

static const opd_kernel kernels[] = {
    REDUCE("GlobalAveragePool", .op = REDUCE_SUM, .mean = true),
    REDUCE("GlobalMaxPool", .op = REDUCE_MAX),
    REDUCE("ReduceMean", .op = REDUCE_SUM, .mean = true),

    REDUCE("ReduceMax", .op = REDUCE_MAX),
    REDUCE("ReduceMin", .op = REDUCE_MIN),
#ifndef SIMD_BFLOAT16 /* these operators are sensitive */
    REDUCE("ReduceSum", .op = REDUCE_SUM),
    REDUCE("ReduceSumSquare", .op = REDUCE_SQUARES),
    REDUCE("ReduceL2", .op = REDUCE_SQUARES, .root = true),
#endif
};

DEFINE_TABLE(reduce, kernels);
