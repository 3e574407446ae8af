/* Reductions, softmax and normalisations, with a group of lanes for each row. */

/* One thread's part in a row. */
struct row {
    const struct reduce_args *args;
    struct place start;
    uint32_t lane;
};

#define FOR_EACH_LANE(each, row)                                                                   \
    for (uint32_t each = (row)->lane; each - (row)->lane < LANES_HELD((row)->args->lanes); each++)
#define FOR_EACH_ELEMENT(i, lane, row)                                                             \
    ROLLED for (uint32_t i = (lane); i < (row)->args->length; i += (row)->args->lanes)

INLINE struct place element(const struct row *row, uint32_t index)
{
    struct place place = locate(&row->args->inner, index);

    UNROLL
    for (int i = 0; i < OPERAND_COUNT; i++) {
        place.offsets[i] += row->start.offsets[i];
    }
    return place;
}

INLINE float load_at(const struct row *row, int operand, struct place place)
{
    return load(row->args->operands[operand], place.offsets[operand]);
}

INLINE float combine(enum gpu_reduction how, float a, float b)
{
    return how == REDUCTION_MAX ? greater(a, b) : how == REDUCTION_MIN ? lesser(a, b) : a + b;
}

enum term {
    TERM_PLAIN,
    TERM_SQUARE,
    TERM_EXP,
};

/* The sum, maximum or minimum of a function of x - pivot - mean. */
INLINE float accumulate(const struct row *row, enum gpu_reduction how, enum term term, float pivot,
                        float mean)
{
    float none = how == REDUCTION_MAX ? -INFINITY : how == REDUCTION_MIN ? INFINITY : 0;
    float result = none;

    FOR_EACH_LANE (lane, row) {
        float partial = none;

        FOR_EACH_ELEMENT (i, lane, row) {
            float x = load_at(row, OPERAND_X, element(row, i)) - pivot - mean;

            partial = combine(how, partial,
                              term == TERM_EXP      ? expf(x)
                              : term == TERM_SQUARE ? x * x
                                                    : x);
        }
        result = combine(how, result, partial);
    }
    return combine_lanes(how, result, row->args->lanes);
}

INLINE void reduce(const struct row *row)
{
    const struct reduce_args *args = row->args;
    float result = accumulate(row, args->reduction, TERM_PLAIN, 0, 0);

    if (row->lane == 0) {
        store(args->operands[OPERAND_Y], row->start.offsets[OPERAND_Y],
              args->reduction == REDUCTION_MEAN ? result / (float)args->length : result);
    }
}

INLINE void softmax(const struct row *row)
{
    const struct reduce_args *args = row->args;
    float top = accumulate(row, REDUCTION_MAX, TERM_PLAIN, 0, 0);
    float sum = accumulate(row, REDUCTION_SUM, TERM_EXP, top, 0);

    FOR_EACH_LANE (lane, row) {
        FOR_EACH_ELEMENT (i, lane, row) {
            struct place place = element(row, i);
            float x = load_at(row, OPERAND_X, place) - top;

            store(args->operands[OPERAND_Y], place.offsets[OPERAND_Y],
                  args->reduction == REDUCTION_SOFTMAX ? expf(x) / sum : x - logf(sum));
        }
    }
}

/* Distances are taken from the first element, so that a large mean costs no digits. */
INLINE void normalize(const struct row *row)
{
    const struct reduce_args *args = row->args;
    bool centred = args->reduction == REDUCTION_DEVIATION;
    float count = (float)args->length;
    float pivot = centred ? load_at(row, OPERAND_X, row->start) : 0;
    float mean = centred ? accumulate(row, REDUCTION_SUM, TERM_PLAIN, pivot, 0) / count : 0;
    float spread =
        sqrtf(accumulate(row, REDUCTION_SUM, TERM_SQUARE, pivot, mean) / count + args->epsilon);

    FOR_EACH_LANE (lane, row) {
        FOR_EACH_ELEMENT (i, lane, row) {
            struct place place = element(row, i);
            float y = (load_at(row, OPERAND_X, place) - pivot - mean) / spread *
                      load_at(row, OPERAND_B, place);

            store(args->operands[OPERAND_Y], place.offsets[OPERAND_Y],
                  args->operands[OPERAND_C].data ? y + load_at(row, OPERAND_C, place) : y);
        }
    }
}

/* `threads` is a multiple of `lanes`, so a group leaves or stays as one. */
KERNEL(reduce)(const struct reduce_args args)
{
    if (THREAD >= args.threads || THREAD % LANES_HELD(args.lanes) != 0) {
        return;
    }
    struct row row = {&args, locate(&args.outer, THREAD / args.lanes), THREAD % args.lanes};

    if (args.reduction <= REDUCTION_MIN) {
        reduce(&row);
    } else if (args.reduction <= REDUCTION_LOG_SOFTMAX) {
        softmax(&row);
    } else {
        normalize(&row);
    }
}
