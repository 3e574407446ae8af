/* A trial has one run of layers in int8 and all the others in float. Their errors roughly add up,
 * so halving the worst run again and again finds the few layers that cause most of the whole.
 *
 * The error is taken at the last layers, on a few calibration pictures. There a detector's scores
 * and boxes count alike, and no Softmax or suppression hides a change or blows it up. */
#include "daemon/quantize/sensitivity.h"

#include <math.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/quantize/observer.h"
#include "daemon/quantize/pictures.h"
#include "daemon/quantize/qdq.h"

enum {
    MOST_PICTURES = 6,
    MOST_SPLITS = 20,
};

/* Errors are squared, and are shares of the float results' variance. */
#define GOOD_ERROR (0.05 * 0.05)
#define LEAST_SHARE 0.12  /* of the error, for a run to be looked into */
#define GAIN_PER_WORK 3.0 /* a share of the work in float must remove thrice that of the error */

struct layer_run {
    size_t first; /* among the candidates */
    size_t count;
    double error;
    bool settled;
};

struct float_result {
    float *elements;
    int64_t count;
    double variance; /* times the count */
};

struct trials {
    struct quantizer *quantizer;
    struct pool pool;
    struct value **values; /* the last layers' outputs */
    size_t value_count;
    opd_tensor *inputs[MOST_PICTURES];
    size_t picture_count;
    struct float_result *results; /* by picture and value */
    size_t picture;               /* that is running */
    double error;

    struct quant_layer **candidates; /* in the graph's order */
    size_t candidate_count;
    struct layer_run runs[MOST_SPLITS + 1];
    size_t run_count;
};

static bool keep_result(void *context, size_t index, const opd_tensor *tensor)
{
    struct trials *trials = context;
    struct float_result *result = &trials->results[trials->picture * trials->value_count + index];
    const float *x = tensor->data;
    double mean = 0;

    result->count = opd_shape_count(tensor->rank, tensor->shape);
    result->elements = pool_copy(&trials->pool, x, (size_t)result->count, sizeof *x);
    for (int64_t i = 0; i < result->count; i++) {
        mean += x[i] / (double)result->count;
    }
    for (int64_t i = 0; i < result->count; i++) {
        double deviation = result->count > 1 ? x[i] - mean : x[i];

        result->variance += deviation * deviation;
    }
    return result->elements != NULL;
}

/* No result counts as worse than a guess, which is also what one of another shape is. */
static bool compare_result(void *context, size_t index, const opd_tensor *tensor)
{
    struct trials *trials = context;
    const struct float_result *result =
        &trials->results[trials->picture * trials->value_count + index];
    const float *x = tensor->data;
    double sum = opd_shape_count(tensor->rank, tensor->shape) == result->count ? 0 : INFINITY;

    for (int64_t i = 0; isfinite(sum) && i < result->count; i++) {
        sum += ((double)x[i] - result->elements[i]) * ((double)x[i] - result->elements[i]);
    }
    if (result->variance > 0) {
        trials->error +=
            fmin(sum / result->variance, 1) / (double)(trials->picture_count * trials->value_count);
    }
    return true;
}

static opd_status run_model(struct trials *trials, const char *path, tensor_visitor *visit,
                            opd_error *error)
{
    struct model *model;
    opd_status status = observer_load(&model, trials->quantizer->engine, path, trials->values,
                                      trials->value_count, error);

    for (size_t i = 0; !status && i < trials->picture_count; i++) {
        trials->picture = i;
        status = observer_run(model, trials->inputs[i], visit, trials, error);
    }
    model_free(model);
    return status;
}

static opd_status prepare(struct trials *trials, opd_error *error)
{
    const struct quantizer *quantizer = trials->quantizer;
    const struct network *network = &quantizer->network;

    for (size_t i = 0; i < network->layer_count; i++) {
        if (network->layers[i].is_last &&
            !POOL_APPEND(&trials->pool, trials->values, trials->value_count,
                         node_out(network->layers[i].node, 0))) {
            return FAIL_NO_MEMORY(error);
        }
    }
    trials->picture_count = size_min(quantizer->picture_count, MOST_PICTURES);
    trials->results = pool_allocate(&trials->pool, trials->picture_count * trials->value_count,
                                    sizeof *trials->results);
    if (!trials->results) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < trials->picture_count; i++) {
        if (picture_load_inputs(quantizer->engine->host, &quantizer->interface,
                                quantizer->pictures[i], &trials->pool, &trials->inputs[i], error)) {
            return error->status;
        }
    }
    return run_model(trials, quantizer->file.source.path, keep_result, error);
}

static opd_status measure(struct trials *trials, struct layer_run *run, opd_error *error)
{
    struct quantizer *quantizer = trials->quantizer;

    for (size_t i = 0; i < trials->candidate_count; i++) {
        bool inside = i >= run->first && i < run->first + run->count;

        trials->candidates[i]->float_cause = inside ? FLOAT_NOT : FLOAT_SENSITIVE;
    }
    quantizer_tell_progress(quantizer, "Measuring layers", trials->run_count - 1, MOST_SPLITS + 1);
    trials->error = 0;
    if (qdq_write(&quantizer->network, &quantizer->file, quantizer->output, error) ||
        run_model(trials, quantizer->output, compare_result, error)) {
        return error->status;
    }
    run->error = trials->error;
    return OPD_OK;
}

static opd_status split(struct trials *trials, struct layer_run *run, opd_error *error)
{
    struct layer_run *second = &trials->runs[trials->run_count++];
    double whole = run->error;

    *second =
        (struct layer_run){run->first + run->count / 2, run->count - run->count / 2, 0, false};
    run->count /= 2;
    if (measure(trials, run, error)) {
        return error->status;
    }
    /* The difference is good enough where it is most of the whole. */
    second->error = whole - run->error;
    return run->error < whole / 2 && second->count > 1 ? OPD_OK : measure(trials, second, error);
}

static struct layer_run *worst_run(struct trials *trials, double *total)
{
    struct layer_run *worst = NULL;

    *total = 0;
    for (struct layer_run *run = trials->runs; run < trials->runs + trials->run_count; run++) {
        *total += run->error;
        worst = !run->settled && (!worst || run->error > worst->error) ? run : worst;
    }
    return worst;
}

/* Sets `kept` for the candidates that are to stay in float, which are never all of them. */
static opd_status bisect(struct trials *trials, bool *kept, opd_error *error)
{
    struct layer_run *run = &trials->runs[trials->run_count++];
    size_t left = trials->candidate_count;
    double total;

    run->count = left;
    opd_status status = measure(trials, run, error);
    while (!status && (run = worst_run(trials, &total)) && total > GOOD_ERROR &&
           run->error > LEAST_SHARE * total) {
        if (run->count > 1 && trials->run_count <= MOST_SPLITS) {
            status = split(trials, run, error);
            continue;
        }
        double work = 0;
        for (size_t i = run->first; i < run->first + run->count; i++) {
            work += trials->candidates[i]->work;
        }
        run->settled = true;
        if (run->count < left && run->error > GAIN_PER_WORK * work * (total - run->error)) {
            memset(kept + run->first, true, run->count);
            left -= run->count;
            run->error = 0;
        }
    }
    return status;
}

opd_status keep_sensitive_layers(struct quantizer *quantizer, opd_error *error)
{
    struct network *network = &quantizer->network;
    struct trials trials = {.quantizer = quantizer};
    bool *kept = pool_allocate(&trials.pool, network->layer_count, sizeof *kept);

    trials.candidates =
        pool_allocate(&trials.pool, network->layer_count, sizeof *trials.candidates);
    if (!kept || !trials.candidates) {
        pool_fini(&trials.pool);
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < network->layer_count; i++) {
        trials.candidates[trials.candidate_count] = &network->layers[i];
        trials.candidate_count += network->layers[i].float_cause == FLOAT_NOT;
    }
    bool failed =
        trials.candidate_count > 1 && (prepare(&trials, error) || bisect(&trials, kept, error));
    for (size_t i = 0; i < trials.candidate_count; i++) {
        trials.candidates[i]->float_cause = kept[i] ? FLOAT_SENSITIVE : FLOAT_NOT;
    }
    pool_fini(&trials.pool);
    return failed ? error->status : OPD_OK;
}
