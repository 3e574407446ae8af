/* ArgMax and ArgMin along any axis, in any layout. A NaN is the extreme either way. */
#include "plugins/common/arguments.h"
#include "plugins/simd/core/loops.h"
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/ukernels/reduce.h"

#define LONGEST_AXIS (1 << 22) /* so that an item takes a few milliseconds at most */

enum {
    INPUT,
    OUTPUT,
};

struct arg_max {
    struct parallel_for work;
    struct loops loops; /* over the other axes */
    int64_t length;
    int64_t stride;
    bool largest;
    bool last; /* of equal elements */
};

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *input = call->node->inputs[0];

    if (input->shape[node_axis(call->node, 0)] > LONGEST_AXIS) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the axis is too long");
    }
    return memory_bound_estimate(call, 6 * (double)value_count(input), estimate);
}

INLINE ivec is_nan(vec x)
{
    return x != x; /* NOLINT(misc-redundant-expression) */
}

/* The first of equals, in a row that lies together: its extreme, and then where that is. */
INLINE int64_t search_row(enum reduce_op op, const float *row, int64_t length)
{
    vec extreme = vec_splat(reduce_row(op, row, length));
    int64_t place = 0;

    for (int lane = LANES; lane == LANES && place < length; place += lane) {
        vec x = vec_load(row + place);

        lane = vec_find_above((vec)(((x == extreme) | is_nan(x)) & (ivec)vec_splat(1)), vec_zero());
    }
    return least(place, length - 1);
}

/* For `count` columns, `step` apart. */
INLINE ivec search_columns(const struct arg_max *search, const float *from, int64_t step,
                           int64_t count)
{
    ivec sign = (ivec){0} + (search->largest ? 0 : INT32_MIN);
    vec best = vec_splat(-INFINITY);
    ivec places = {0};

    for (int64_t i = 0; i < search->length; i++) {
        int64_t place = search->last ? search->length - 1 - i : i;
        const float *row = from + place * search->stride;
        vec x = vec_load(row);

        if (step != 1) {
            UNROLL
            for (int lane = 0; lane < LANES; lane++) {
                x[lane] = row[least(lane, count - 1) * step];
            }
        }
        x = (vec)((ivec)x ^ sign);

        ivec better = (~(x <= best) & ~is_nan(best)) | -(i == 0);

        best = (vec)((better & (ivec)x) | (~better & (ivec)best));
        places = (better & (int32_t)place) | (~better & places);
    }
    return places;
}

/* An item is LANES places of the innermost loop. */
static void run_strips(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct arg_max search = *(const struct arg_max *)call->binding;
    const struct loop across = search.loops.of[0];
    int64_t strips = divide_up(across.size, LANES);
    bool by_rows = search.stride == 1 && search.length > 4 && !search.last;

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t column = item % strips * LANES;
        int64_t count = least(LANES, across.size - column);
        int64_t step = across.strides[INPUT];
        int64_t offsets[LOOPS_TENSORS];

        loops_locate(&search.loops, 1, item / strips, offsets);

        const float *from = (const float *)call->inputs[0]->data + offsets[INPUT] + column * step;
        int64_t *to =
            (int64_t *)call->outputs[0]->data + offsets[OUTPUT] + column * across.strides[OUTPUT];
        ivec places = by_rows ? (ivec){0} : search_columns(&search, from, step, count);

        for (int64_t i = 0; i < count; i++) {
            to[i * across.strides[OUTPUT]] =
                !by_rows         ? places[i]
                : search.largest ? search_row(REDUCE_MAX, from + i * step, search.length)
                                 : search_row(REDUCE_MIN, from + i * step, search.length);
        }
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *output = call->outputs[0];
    int along = node_axis(call->node, 0);
    struct arg_max search = {.length = input->shape[along],
                             .stride = input->strides[along],
                             .largest = node_is(call->node, "ArgMax"),
                             .last = node_int(call->node, "select_last_index", 0) != 0};

    for (int axis = 0; axis < input->rank; axis++) {
        int kept = axis - (axis > along && output->rank < input->rank);

        if (axis != along) {
            loops_add(&search.loops, (struct loop){input->shape[axis],
                                                   {input->strides[axis], output->strides[kept]}});
        }
    }
    loops_finish(&search.loops);
    search.work = parallel_for_new(
        call, divide_up(search.loops.of[0].size, LANES) * loops_iterations(&search.loops, 1),
        run_strips);
    return binding_new(call, &search, sizeof search, error);
}

static const opd_signature signatures[] = {
    {INPUTS(FLOATS(.density = OPD_STRIDED)),
     OUTPUTS({.dtypes = OPD_BIT(OPD_INT64), .density = OPD_STRIDED})},
};

/* clang-format off */
#define SEARCH(op) \
    {PARALLEL_KERNEL("search", op), SIGNATURES(signatures), .supports = supports, .bind = bind, \
     .run = parallel_for_run}
/* clang-format on */

static const opd_kernel kernels[] = {SEARCH("ArgMax"), SEARCH("ArgMin")};

DEFINE_TABLE(arg_max, kernels);
