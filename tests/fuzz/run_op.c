/* A run_op request, through the worker's handler, the planner and the kernels. */
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rig.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct worker_process *worker = rig_worker();
    struct request request;
    opd_error error;

    /* opd sends nothing else to a worker without a model. */
    bool wanted = !request_parse(&request, data, size, worker->engine.max_bytes, &error) &&
                  request.method == METHOD_RUN_OP;
    request_fini(&request);
    if (wanted) {
        rig_run(0, data, size);
        /* Each input starts without plans, and with an arena of exactly its own size. */
        op_cache_clear(&worker->op_cache);
        engine_trim(&worker->engine, 0);
    }
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    return fuzz_mutate_message(data, size, capacity, seed);
}
