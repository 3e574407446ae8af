/* A model file, through the reader, the passes, the trial plans and the warm-up run. A file of
 * external data lies beside it. */
#include "proto/util/folder.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rig.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char weights[4096] = {1};
    struct engine *engine = &rig_worker()->engine;
    struct model *model = model_new(engine);
    char snapshot[PATH_MAX];
    char path[PATH_MAX];
    opd_error error;

    fuzz_write(path, "weights.data", weights, sizeof weights);
    fuzz_write(path, "model.onnx", data, size);
    (void)snprintf(snapshot, sizeof snapshot, "%s/snapshot", fuzz_folder());

    /* It is read in place, or as for a local worker, or as for a remote one. */
    struct onnx_source source = {.path = path, .snapshot = size % 4 < 2 ? NULL : snapshot};
    REQUIRE(model);
    if (size % 4 < 3 || !fuzz_check(onnx_snapshot(&source, &error), &error)) {
        (void)fuzz_check(model_load(model, &source, NULL, &error), &error);
    }
    model_free(model);
    engine_trim(engine, 0);
    tree_remove(snapshot);
    return 0;
}
