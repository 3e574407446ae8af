/* The statistics extension. perf_analyzer reads its keys without looking whether they are there, so
 * what opd does not measure is given as zero. */
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/oip/documents.h"
#include "daemon/server/frontends/oip/fields.h"

static void pack_duration(struct pack *pack, const char *key, int64_t count, int64_t total_us)
{
    pack_map(pack, key);
    pack_int(pack, "count", count);
    pack_int(pack, "ns", total_us * 1000);
    pack_end(pack);
}

/* Gathering and scattering are part of a run. */
static void pack_compute(struct pack *pack, int64_t count, int64_t total_us)
{
    pack_duration(pack, "compute_input", count, 0);
    pack_duration(pack, "compute_infer", count, total_us);
    pack_duration(pack, "compute_output", count, 0);
}

static void pack_requests(struct pack *pack, const struct counters *counters)
{
    pack_map(pack, "inference_stats");
    pack_duration(pack, "success", counters->latency.count, counters->latency.sum_us);
    pack_duration(pack, "fail", counters_failures(counters), counters->failed_us);
    pack_duration(pack, "queue", counters->queue.count, counters->queue.sum_us);
    pack_compute(pack, counters->queue.count, counters->request_compute_us);
    pack_duration(pack, "cache_hit", 0, 0);
    pack_duration(pack, "cache_miss", 0, 0);
    pack_end(pack);
}

static void pack_model(struct pack *pack, const struct served_model *model)
{
    const struct counters *counters = model->queue.counters;

    pack_map(pack, NULL);
    pack_string(pack, "name", model->name);
    pack_version(pack, "version", model->version);
    pack_int(pack, "last_inference", counters->last_answer_ms);
    pack_int(pack, "inference_count", counters->samples);
    pack_int(pack, "execution_count", counters->compute.count);
    pack_requests(pack, counters);
    pack_map(pack, "response_stats");
    pack_end(pack);
    pack_array(pack, "batch_stats");
    for (size_t size = 0; size < counters->batch_limit; size++) {
        if (counters->batches[size].runs > 0) {
            pack_map(pack, NULL);
            pack_int(pack, "batch_size", (int64_t)size);
            pack_compute(pack, counters->batches[size].runs, counters->batches[size].compute_us);
            pack_end(pack);
        }
    }
    pack_end(pack);
    pack_array(pack, "memory_usage");
    pack_end(pack);
    pack_end(pack);
}

opd_status document_statistics(const struct document_query *query, struct pack *pack,
                               opd_error *error)
{
    const struct models *models = query->api->models;
    struct served_model *named = NULL;

    if (query->model &&
        models_find(models, query->model, query->version, &named, error) != OPD_OK) {
        return error->status;
    }
    pack_array(pack, "model_stats");
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        bool wanted =
            !named || (query->version ? model == named : strcmp(model->name, named->name) == 0);

        if (wanted && model->state == MODEL_READY) {
            pack_model(pack, model);
        }
    }
    pack_end(pack);
    return OPD_OK;
}
