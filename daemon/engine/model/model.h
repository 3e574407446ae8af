/* A graph that can be planned at any shapes: an ONNX file, or the one node of a run_op request. */
#ifndef ENGINE_MODEL_H
#define ENGINE_MODEL_H

#include "daemon/engine/engine.h"
#include "daemon/engine/onnx/onnx.h"
#include "daemon/engine/passes/stages.h"
#include "daemon/engine/tune/tuning.h"

struct model {
    struct engine *engine;
    struct graph graph;
    struct interface interface; /* empty for a single operator */
    struct stage *stages;
    size_t stage_count;
    struct policy policy;
    struct folding folding;
    bool widens;
    int64_t max_batch; /* up to which a device's plans are made at load */
    bool rounds;       /* a plan that was warmed uses policy.narrow */

    /* Optional. model_load() calls it on the graph as it was read. */
    opd_status (*amend)(struct model *model, void *context, opd_error *error);
    void *amend_context;

    const opd_tensor *sample; /* inputs, without data, that are known to work; or NULL */
    struct tuning tuning;
    struct shelf shelf;
};

/* What a plan is asked for. */
struct query {
    const opd_tensor *inputs; /* each with its format; data is read only where it is keyed */
    const bool *wanted;       /* by output; NULL for all */
    opd_format formats[OPD_MAX_RANK + 1]; /* of outputs, by rank; or OPD_FORMAT_ANY */
};

/* An empty model, for the engine's device if it has one, or NULL. */
struct model *model_new(struct engine *engine);
void model_free(struct model *model);

/* Before it is loaded: "float32", "float16" or "bfloat16". */
opd_status model_set_precision(struct model *model, const char *name, opd_error *error);

/* Reads, folds and analyses a file, and warms its plans, as model_warm() does.
 * Folded weights go to an unnamed file in `scratch`, or stay in memory if that is NULL. */
opd_status model_load(struct model *model, const struct onnx_source *source, const char *scratch,
                      opd_error *error);

/* Finishes a model whose graph the caller has built around one node. */
opd_status model_finish_op(struct model *model, opd_error *error);

/* The cached plan of a stage, which is made if need be. It stays until engine_trim(). */
opd_status model_plan(struct model *model, size_t stage, const struct query *query,
                      struct entry **entry, opd_error *error);

/* Fills a zeroed plan outside the cache. Call graph_fini() on its graph whatever the result. */
opd_status model_draft(const struct model *model, size_t stage, const struct query *query,
                       const struct plan *like, struct reviser reviser, struct plan *plan,
                       opd_error *error);

/* Sets the formats that a request for these inputs gets by default. */
void query_preserve(struct query *query, size_t input_count);

/* Unless the stage is the last, asks instead for what it hands on: every output, as it lies. */
void query_for_stage(struct query *query, const struct model *model, size_t stage);

/* Makes an input describe a dense one with another size of axis 0, and its axes in the same order.
 */
void tensor_resize_batch(opd_tensor *tensor, int64_t samples);

/* Kernels are chosen once for each class of batch size, at the size that this returns, so that a
 * sample's result does not depend on which sizes came before. */
int64_t batch_class(int64_t samples);

/* Drops the model's plans, of which none may be in use, if its tuning file has changed. */
void model_follow_tuning(struct model *model);

/* The first input whose elements planning needs, or SIZE_MAX. */
size_t model_keyed_input(const struct model *model);

#endif
