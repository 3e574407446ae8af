#include "daemon/server/config/pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "proto/util/text.h"

struct pipeline *pipeline_new(const char *path)
{
    struct pipeline *pipeline = calloc(1, sizeof *pipeline);

    if (pipeline && !(pipeline->path = pool_string(&pipeline->pool, path))) {
        pipeline_free(pipeline);
        return NULL;
    }
    return pipeline;
}

void pipeline_free(struct pipeline *pipeline)
{
    if (pipeline) {
        pool_fini(&pipeline->pool);
        free(pipeline);
    }
}

struct pipeline_step *pipeline_add_step(struct pipeline *pipeline, int line, opd_error *error)
{
    struct pipeline_step step = {
        .line = line,
        .crop = {.source = PIPELINE_NO_STEP,
                 .min_score = SETTING_UNSET,
                 .iou = SETTING_UNSET,
                 .agnostic = SETTING_UNSET},
    };

    if (pipeline->step_count == PIPELINE_MAX_STEPS) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "there may be at most %d steps",
                      PIPELINE_MAX_STEPS);
        return NULL;
    }
    if (!POOL_APPEND(&pipeline->pool, pipeline->steps, pipeline->step_count, step)) {
        (void)FAIL_NO_MEMORY(error);
        return NULL;
    }
    return &pipeline->steps[pipeline->step_count - 1];
}

opd_status pipeline_blame(const struct pipeline *pipeline, const struct pipeline_step *step,
                          opd_error *error)
{
    return error_prefix(error, "%s:%d: step \"%.100s\": ", pipeline->path, step->line, step->name);
}

opd_status pipeline_check_order(const struct pipeline *pipeline, opd_error *error)
{
    uint64_t done = 0;

    for (size_t round = 0; round < pipeline->step_count; round++) {
        for (size_t i = 0; i < pipeline->step_count; i++) {
            done |= pipeline->steps[i].needs & ~done ? 0 : step_bit(i);
        }
    }
    if ((size_t)__builtin_popcountll(done) == pipeline->step_count) {
        return OPD_OK;
    }
    /* Going back from any step that is left leads into a cycle. */
    const struct pipeline_step *step = &pipeline->steps[__builtin_ctzll(~done)];
    for (size_t i = 0; i < pipeline->step_count; i++) {
        step = &pipeline->steps[__builtin_ctzll(step->needs & ~done)];
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "it is in a cycle, and waits for its own results");
    return pipeline_blame(pipeline, step, error);
}

static bool may_run(const struct pipeline_step *step, const struct named_pipeline *other)
{
    return strcmp(step->model, other->name) == 0 &&
           (step->version == 0 || step->version == other->version);
}

/* NOLINTNEXTLINE(misc-no-recursion): it visits each pipeline once */
static bool reaches_first(const struct pipeline_step *step, struct named_pipeline *all,
                          size_t count)
{
    bool reaches = may_run(step, all);

    for (struct named_pipeline *other = all + 1; !reaches && other < all + count; other++) {
        if (other->visited || !may_run(step, other)) {
            continue;
        }
        other->visited = true;
        for (size_t i = 0; !reaches && i < other->pipeline->step_count; i++) {
            reaches = reaches_first(&other->pipeline->steps[i], all, count);
        }
    }
    return reaches;
}

opd_status pipeline_check_nesting(struct named_pipeline *all, size_t count, opd_error *error)
{
    const struct pipeline *pipeline = all->pipeline;

    for (size_t i = 0; i < pipeline->step_count; i++) {
        if (reaches_first(&pipeline->steps[i], all, count)) {
            opd_error_set(error, OPD_INVALID_ARGUMENT,
                          "it is in a cycle, since its model leads back to \"%s\"", all->name);
            return pipeline_blame(pipeline, &pipeline->steps[i], error);
        }
    }
    return OPD_OK;
}

void pipeline_pack_bindings(const struct pipeline_bindings *bindings, const char *key,
                            struct pack *pack)
{
    pack_map(pack, key);
    for (size_t i = 0; i < bindings->count; i++) {
        pack_string(pack, bindings->items[i].port, bindings->items[i].name);
    }
    pack_end(pack);
}

void pipeline_pack(const struct pipeline *pipeline, struct pack *pack)
{
    if (!pipeline) {
        pack_nil(pack, "pipeline");
        return;
    }
    pack_array(pack, "pipeline");
    for (size_t i = 0; i < pipeline->step_count; i++) {
        const struct pipeline_step *step = &pipeline->steps[i];
        size_t source = step->crop.source;

        pack_map(pack, NULL);
        pack_string(pack, "step", step->name);
        pack_string(pack, "model", step->model);
        pack_int_or_nil(pack, "version", step->version != 0, step->version);
        if (pipeline->is_ensemble) {
            pipeline_pack_bindings(&step->inputs, "inputs", pack);
            pipeline_pack_bindings(&step->outputs, "outputs", pack);
        } else {
            pack_string(pack, "crop",
                        source == PIPELINE_NO_STEP ? NULL : pipeline->steps[source].name);
        }
        pack_end(pack);
    }
    pack_end(pack);
}
