#include "daemon/check/check_model.h"

#include "daemon/base/memory.h"
#include "daemon/engine/model/run.h"

static void pack_report(struct model *model, struct pack *pack)
{
    struct query query = {.inputs = model->sample};
    const struct plan *plan = NULL;
    opd_error error;

    pack_success(pack);
    interface_pack(&model->interface, pack);
    if (!model->sample) {
        pack_string(pack, "explain_error", model->interface.why_not);
    } else {
        query_preserve(&query, model->graph.input_count);
        if (model_plan(model, 0, &query, &plan, &error)) {
            pack_string(pack, "explain_error", error.message);
        } else {
            pack_map(pack, "explain");
            run_explain(model, &query, plan, 0, pack);
            plan_release(plan);
            pack_end(pack);
        }
    }
    pack_end(pack);
}

opd_status check_model(struct engine *engine, const char *path, struct pack *reply,
                       opd_error *error)
{
    struct model *model = model_new(engine);
    opd_status status = model ? model_load(model, &(struct onnx_source){.path = path}, NULL, error)
                              : FAIL_NO_MEMORY(error);

    if (!status) {
        pack_report(model, reply);
    }
    model_free(model);
    return status;
}
