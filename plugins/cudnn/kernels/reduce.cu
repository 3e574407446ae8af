/* Reductions, softmax and normalisations, with a team of lanes for each row. */

/* One thread's part in a row. */
struct row {
    const struct rows *rows;
    struct place start;
    uint32_t lane;
};

#define FOR_EACH_LANE(each, row)                                                                   \
    for (uint32_t each = (row)->lane; each - (row)->lane < LANES_HELD((row)->rows->lanes); each++)
#define FOR_EACH_ELEMENT(i, lane, row)                                                             \
    ROLLED for (uint32_t i = (lane); i < (row)->rows->length; i += (row)->rows->lanes)

INLINE struct place element(const struct row *row, uint32_t index)
{
    struct place place = locate(&row->rows->inner, index);

    UNROLL
    for (int i = 0; i < OPERAND_COUNT; i++) {
        place.offsets[i] += row->start.offsets[i];
    }
    return place;
}

INLINE float load_at(const struct row *row, int operand, struct place place)
{
    return load(row->rows->operands[operand], place.offsets[operand]);
}

INLINE float combine(enum summary how, float a, float b)
{
    return how == SUMMARY_MAX ? greater(a, b) : how == SUMMARY_MIN ? lesser(a, b) : a + b;
}

enum term {
    TERM_PLAIN,
    TERM_SQUARE,
    TERM_EXP,
};

/* The sum, maximum or minimum of a function of x - pivot - mean. */
INLINE float fold(const struct row *row, enum summary how, enum term term, float pivot, float mean)
{
    float none = how == SUMMARY_MAX ? -INFINITY : how == SUMMARY_MIN ? INFINITY : 0;
    float result = none;

    FOR_EACH_LANE (lane, row) {
        float share = none;

        FOR_EACH_ELEMENT (i, lane, row) {
            float x = load_at(row, OPERAND_X, element(row, i)) - pivot - mean;

            share = combine(how, share,
                            term == TERM_EXP      ? expf(x)
                            : term == TERM_SQUARE ? x * x
                                                  : x);
        }
        result = combine(how, result, share);
    }
    return combine_lanes(how, result, row->rows->lanes);
}

INLINE void reduce(const struct row *row)
{
    const struct rows *rows = row->rows;
    float result = fold(row, rows->summary, TERM_PLAIN, 0, 0);

    if (row->lane == 0) {
        store(rows->operands[OPERAND_Y], row->start.offsets[OPERAND_Y],
              rows->summary == SUMMARY_MEAN ? result / (float)rows->length : result);
    }
}

INLINE void softmax(const struct row *row)
{
    const struct rows *rows = row->rows;
    float top = fold(row, SUMMARY_MAX, TERM_PLAIN, 0, 0);
    float sum = fold(row, SUMMARY_SUM, TERM_EXP, top, 0);

    FOR_EACH_LANE (lane, row) {
        FOR_EACH_ELEMENT (i, lane, row) {
            struct place place = element(row, i);
            float x = load_at(row, OPERAND_X, place) - top;

            store(rows->operands[OPERAND_Y], place.offsets[OPERAND_Y],
                  rows->summary == SUMMARY_SOFTMAX ? expf(x) / sum : x - logf(sum));
        }
    }
}

/* Distances are taken from the first element, so that a large mean costs no digits. */
INLINE void normalize(const struct row *row)
{
    const struct rows *rows = row->rows;
    bool centred = rows->summary == SUMMARY_DEVIATION;
    float count = (float)rows->length;
    float pivot = centred ? load_at(row, OPERAND_X, row->start) : 0;
    float mean = centred ? fold(row, SUMMARY_SUM, TERM_PLAIN, pivot, 0) / count : 0;
    float spread = sqrtf(fold(row, SUMMARY_SUM, TERM_SQUARE, pivot, mean) / count + rows->epsilon);

    FOR_EACH_LANE (lane, row) {
        FOR_EACH_ELEMENT (i, lane, row) {
            struct place place = element(row, i);
            float y = (load_at(row, OPERAND_X, place) - pivot - mean) / spread *
                      load_at(row, OPERAND_B, place);

            store(rows->operands[OPERAND_Y], place.offsets[OPERAND_Y],
                  rows->operands[OPERAND_C].data ? y + load_at(row, OPERAND_C, place) : y);
        }
    }
}

/* `threads` is a multiple of `lanes`, so a team leaves or stays as one. */
KERNEL(rows)(const struct rows rows)
{
    if (THREAD >= rows.threads || THREAD % LANES_HELD(rows.lanes) != 0) {
        return;
    }
    struct row row = {&rows, locate(&rows.outer, THREAD / rows.lanes), THREAD % rows.lanes};

    if (rows.summary <= SUMMARY_MIN) {
        reduce(&row);
    } else if (rows.summary <= SUMMARY_LOG_SOFTMAX) {
        softmax(&row);
    } else {
        normalize(&row);
    }
}
