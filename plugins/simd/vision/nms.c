/* NonMaxSuppression. The candidates are sorted once, and each is then held against a vector of the
 * boxes kept so far at a time. The arithmetic is that of `reference`, to the bit. */
#include "plugins/common/arguments.h"
#include "plugins/simd/core/kernel.h"
#include "plugins/simd/index/sort.h"

#define CHECKPOINT 2097152 /* pairs of boxes between two */

enum {
    BOXES,
    SCORES,
    MOST_PER_CLASS,
    OVERLAP_THRESHOLD,
    SCORE_THRESHOLD,
};

struct box {
    float low[2];
    float high[2];
    float area;
};

/* LANES boxes. Zeroed ones overlap nothing. */
struct boxes {
    vec low[2];
    vec high[2];
    vec area;
};

struct suppression {
    const opd_call *call;
    bool centred;
    float threshold;
    int64_t most;
    struct boxes *kept;
    struct ranked *candidates; /* and as many again for sorting */
    int64_t found;
    int64_t pairs; /* since the last checkpoint */
};

static int64_t kept_bytes(const opd_call *call)
{
    return aligned_bytes(divide_up(call->inputs[SCORES]->shape[2], LANES), sizeof(struct boxes));
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *scores = call->node->inputs[SCORES];

    if (scores->shape[2] > UINT32_MAX) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "there are too many boxes");
    }
    estimate->flops = 100 * (double)value_count(scores); /* the boxes decide */
    estimate->cost = 200 + estimate->flops / LANES;
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    (void)error;
    call->workspace_bytes =
        (size_t)(kept_bytes(call) +
                 aligned_bytes(call->inputs[SCORES]->shape[2], 2 * sizeof(struct ranked)));
    return OPD_OK;
}

static int64_t list_candidates(const struct suppression *nms, const float *scores)
{
    const opd_tensor *given = call_input(nms->call, SCORE_THRESHOLD);
    float threshold = given ? *(const float *)given->data : 0;
    int64_t boxes = nms->call->inputs[SCORES]->shape[2];
    int64_t count = 0;

    for (int64_t first = 0; first < boxes; first += LANES) {
        int lane = given ? vec_find_above(vec_load(scores + first), vec_splat(threshold)) : 0;

        for (int64_t i = first + lane; i < least(first + LANES, boxes); i++) {
            if (given ? scores[i] > threshold : !isnan(scores[i])) {
                nms->candidates[count++] = (struct ranked){descending_key(scores[i]), (uint32_t)i};
            }
        }
    }
    sort_ranked(nms->call->host, nms->candidates, nms->candidates + boxes, count);
    return count;
}

static struct box read_box(const struct suppression *nms, int64_t sample, int64_t place)
{
    const opd_tensor *boxes = nms->call->inputs[BOXES];
    const float *values =
        (const float *)boxes->data + sample * boxes->strides[0] + place * boxes->strides[1];
    struct box box = {.area = 1};

    for (int axis = 0; axis < 2; axis++) {
        double first = values[axis * boxes->strides[2]];
        double second = values[(axis + 2) * boxes->strides[2]];
        double one = nms->centred ? first - second / 2 : first;
        double other = nms->centred ? first + second / 2 : second;

        box.low[axis] = (float)(one < other ? one : other);
        box.high[axis] = (float)(one < other ? other : one);
        box.area *= box.high[axis] - box.low[axis];
    }
    return box;
}

static bool is_suppressed(const struct box *box, const struct boxes *kept, int64_t count,
                          float threshold)
{
    for (int64_t i = 0; i < count; i += LANES, kept++) {
        vec sides[2];

        UNROLL
        for (int axis = 0; axis < 2; axis++) {
            vec low = vec_at_least(vec_splat(box->low[axis]), kept->low[axis]);
            vec high = vec_at_most(vec_splat(box->high[axis]), kept->high[axis]);

            sides[axis] = vec_if_less(low, high, high - low, vec_zero());
        }
        vec shared = sides[0] * sides[1];

        if (vec_find_above(shared, vec_zero()) < LANES &&
            vec_find_above(shared / (kept->area + box->area - shared), vec_splat(threshold)) <
                LANES) {
            return true;
        }
    }
    return false;
}

static void keep(struct boxes *kept, int64_t lane, const struct box *box)
{
    if (lane == 0) {
        *kept = (struct boxes){0};
    }
    for (int axis = 0; axis < 2; axis++) {
        kept->low[axis][lane] = box->low[axis];
        kept->high[axis][lane] = box->high[axis];
    }
    kept->area[lane] = box->area;
}

static bool suppress_class(struct suppression *nms, int64_t sample, int64_t class_index)
{
    const opd_host *host = nms->call->host;
    const opd_tensor *scores = nms->call->inputs[SCORES];
    const opd_tensor *output = nms->call->outputs[0];
    int64_t count = list_candidates(nms, (const float *)scores->data + sample * scores->strides[0] +
                                             class_index * scores->strides[1]);

    for (int64_t i = 0, taken = 0; i < count && taken < nms->most; i++) {
        const int64_t row[] = {sample, class_index, nms->candidates[i].place};
        struct box box = read_box(nms, sample, row[2]);

        nms->pairs += taken + LANES;
        if (nms->pairs > CHECKPOINT) {
            nms->pairs = 0;
            if (!host->checkpoint(host)) {
                return false;
            }
        }
        if (is_suppressed(&box, nms->kept, taken, nms->threshold)) {
            continue;
        }
        keep(&nms->kept[taken / LANES], taken % LANES, &box);
        taken++;
        for (int64_t j = 0; j < 3; j++) {
            ((int64_t *)output->data)[nms->found * output->strides[0] + j * output->strides[1]] =
                row[j];
        }
        nms->found++;
    }
    return host->checkpoint(host);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const opd_tensor *given = call_input(call, OVERLAP_THRESHOLD);
    const int64_t *shape = call->inputs[SCORES]->shape;
    struct suppression nms = {
        .call = call,
        .centred = node_int(call->node, "center_point_box", 0),
        .threshold = given ? *(const float *)given->data : 0,
        .most = tensor_get_int(call->inputs[MOST_PER_CLASS], 0), /* or the output is empty */
        .kept = call->workspace,
        .candidates = (struct ranked *)((char *)call->workspace + kept_bytes(call)),
    };

    if (!(nms.threshold >= 0 && nms.threshold <= 1)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "iou_threshold is %g; expected 0 to 1",
                        nms.threshold);
    }
    for (int64_t i = 0; i < shape[0] * shape[1]; i++) {
        if (!suppress_class(&nms, i / shape[1], i % shape[1])) {
            break;
        }
    }
    call->outputs[0]->shape[0] = nms.found;
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(FLOATS(.density = OPD_STRIDED), FLOATS(.density = OPD_PITCHED), ANY_VIEW,
            FLOATS(.density = OPD_STRIDED)),
     OUTPUTS({.dtypes = OPD_BIT(OPD_INT64), .density = OPD_STRIDED})},
};

static const opd_kernel kernels[] = {
    {PACKING_KERNEL, .name = "sorted", .op = "NonMaxSuppression", SIGNATURES(signatures),
     .supports = supports, .bind = bind, .run = run},
};

DEFINE_TABLE(nms, kernels);
