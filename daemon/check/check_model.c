/* Loads one file with no daemon, and reports on it in one msgpack reply. */

#include "daemon/base/memory.h"
#include "daemon/engine/plan/explain.h"
#include "daemon/worker/worker.h"

static void pack_report(struct model *model, struct pack *pack)
{
    struct query query = {.inputs = model->sample};
    struct entry *entry = NULL;
    opd_error error;

    pack_success(pack);
    interface_pack(&model->interface, pack);
    if (!model->sample) {
        pack_string(pack, "explain_error", model->interface.why_not);
    } else {
        query_preserve(&query, model->graph.input_count);
        query_for_stage(&query, model, 0);
        if (model_plan(model, 0, &query, &entry, &error)) {
            pack_string(pack, "explain_error", error.message);
        } else {
            pack_map(pack, "explain");
            explain_plan(&entry->plan, pack);
            pack_bool(pack, "complete", model->stage_count == 1);
            pack_end(pack);
        }
    }
    pack_end(pack);
}

bool worker_check_model(struct worker *worker, const char *path, const char *precision)
{
    struct onnx_source source = {.path = path};
    struct model *model = model_new(&worker->engine);
    struct pack pack;
    opd_error error;

    pack_init(&pack);
    opd_status status = model ? OPD_OK : FAIL_NO_MEMORY(&error);
    if (!status && precision) {
        status = model_set_precision(model, precision, &error);
    }
    if (status || model_load(model, &source, worker->state_folder, &error)) {
        pack_failure(&pack, &error);
    } else {
        pack_report(model, &pack);
    }
    bool written =
        !pack.failed && fwrite(pack.data, 1, pack.size, stdout) == pack.size && fflush(stdout) == 0;
    pack_fini(&pack);
    model_free(model);
    return written;
}
