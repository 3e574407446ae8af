#include "plugins/cudnn/benchmark.h"

#include "plugins/cudnn/gpu.h"
#include "plugins/cudnn/loop_nest.h"
#include "plugins/cudnn/map.h"

#define REPEATS 3 /* in a recording */
#define REPLAYS 3 /* of which the fastest counts: the first also uploads the recording */
#define LONG_NS 3000000

static size_t room_for(const struct conv_problem *problem, const int64_t *shape)
{
    return align_device(bytes_of(problem, shape));
}

opd_status benchmark_init(struct conv_benchmark *benchmark, const opd_host *host,
                          const struct conv_problem *problem, opd_error *error)
{
    struct addresses *at = &benchmark->addresses;
    void **parts[] = {&at->x, &at->w, &at->y, &at->bias, &at->z};
    const size_t sizes[] = {room_for(problem, problem->x), room_for(problem, problem->w),
                            room_for(problem, problem->y),
                            align_device((size_t)problem->y[1] * sizeof(float)),
                            problem->has_residual ? room_for(problem, problem->y) : 0};
    opd_tensor y = problem_tensor(problem, problem->y);
    opd_tensor bias = tensor_along(NULL, problem->y[1], 1, y.rank);
    size_t bytes = 0;

    *benchmark = (struct conv_benchmark){.host = host, .problem = problem};
    map_init_post_ops(&benchmark->post_ops, &y, &y, &bias, problem->has_residual ? &y : NULL,
                      &(struct post_ops){.activation = problem->activation});
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        bytes += sizes[i];
    }
    TRY(driver.allocate(host, OPD_MEMORY_DEVICE, bytes, &at->x, error));
    for (size_t i = 1; i < COUNT_OF(parts); i++) {
        *parts[i] = (char *)*parts[i - 1] + sizes[i - 1];
    }
    TRY(driver.event_new(host, &benchmark->events[0], error));
    TRY(driver.event_new(host, &benchmark->events[1], error));
    return DRIVER(error, cuMemsetD8Async, (CUdeviceptr)at->x, 0, bytes, gpu.search_stream);
}

void benchmark_fini(struct conv_benchmark *benchmark)
{
    (void)driver.stream_finish(benchmark->host, gpu.search_stream, NULL);
    for (size_t i = 0; i < COUNT_OF(benchmark->events); i++) {
        if (benchmark->events[i]) {
            driver.event_free(benchmark->host, benchmark->events[i]);
        }
    }
    gpu_release(benchmark->host, benchmark->addresses.workspace);
    gpu_release(benchmark->host, benchmark->addresses.x);
}

static opd_status grow_workspace(struct conv_benchmark *benchmark, size_t bytes, opd_error *error)
{
    if (bytes > benchmark->workspace_bytes) {
        gpu_release(benchmark->host, benchmark->addresses.workspace);
        benchmark->addresses.workspace = NULL;
        benchmark->workspace_bytes = 0;
        TRY(driver.allocate(benchmark->host, OPD_MEMORY_DEVICE, bytes,
                            &benchmark->addresses.workspace, error));
        benchmark->workspace_bytes = bytes;
    }
    return OPD_OK;
}

static opd_status queue(const struct conv_benchmark *benchmark, const struct conv_plan *plan,
                        opd_error *error)
{
    const struct addresses *at = &benchmark->addresses;

    TRY(execution_queue(plan->execution, &plan->graph, gpu.search_cudnn, gpu.search_stream, at,
                        error));
    return benchmark->problem->has_post_ops && !plan->graph.fused
               ? map_queue(&benchmark->post_ops, gpu.search_stream, at->y, at->y, at->bias, at->z,
                           error)
               : OPD_OK;
}

/* A small layer takes less time than the call that queues it, so only a recording shows its own. */
static opd_status record(const struct conv_benchmark *benchmark, const struct conv_plan *plan,
                         void **recording, opd_error *error)
{
    opd_status status = OPD_OK;

    TRY(driver.record_begin(benchmark->host, gpu.search_stream, error));
    for (int i = 0; !status && i < REPEATS; i++) {
        status = queue(benchmark, plan, error);
    }
    opd_status ended =
        driver.record_end(benchmark->host, gpu.search_stream, recording, status ? NULL : error);

    return status ? status : ended;
}

static opd_status time_replays(const struct conv_benchmark *benchmark, void *recording,
                               int64_t *nanoseconds, opd_error *error)
{
    const opd_host *host = benchmark->host;

    *nanoseconds = INT64_MAX;
    for (int i = 0; i < REPLAYS; i++) {
        int64_t ns = 0;

        TRY(driver.event_mark(host, benchmark->events[0], gpu.search_stream, error));
        TRY(driver.replay(host, gpu.search_stream, recording, error));
        TRY(driver.event_mark(host, benchmark->events[1], gpu.search_stream, error));
        TRY(driver.event_finish(host, benchmark->events[1], error));
        TRY(driver.event_interval(host, benchmark->events[0], benchmark->events[1], &ns, error));
        *nanoseconds = ns / REPEATS < *nanoseconds ? ns / REPEATS : *nanoseconds;
        if (ns > LONG_NS) {
            break;
        }
    }
    return OPD_OK;
}

opd_status benchmark_time(struct conv_benchmark *benchmark, const struct conv_plan *plan,
                          int64_t *nanoseconds, opd_error *error)
{
    void *recording = NULL;

    TRY(grow_workspace(benchmark, plan->workspace_bytes, error));

    /* The first run loads the engine's code, which a recording does not allow. */
    opd_status status = queue(benchmark, plan, error);

    status = status ? status : driver.stream_finish(benchmark->host, gpu.search_stream, error);
    status = status ? status : record(benchmark, plan, &recording, error);
    status = status ? status : time_replays(benchmark, recording, nanoseconds, error);
    (void)driver.stream_finish(benchmark->host, gpu.search_stream, NULL);
    if (recording) {
        driver.recording_free(benchmark->host, recording);
    }
    return status;
}
