#include "daemon/server/api/api_state.h"

#include "daemon/base/log.h"
#include "daemon/server/workers/supervisor.h"

opd_status api_start(struct api *api, struct state_folder *state, opd_error *error)
{
    TAILQ_INIT(&api->due_runs);
    (void)uv_idle_init(api->loop, &api->run_turn);
    api->run_turn.data = api;
    queue_init(&api->awaiting_hello, &api->scheduler->batcher);
    api->awaiting_hello.max_length = api->config->max_queue;
    return lifecycle_start(&api->lifecycle, api->models, state, error);
}

void api_fini(struct api *api)
{
    lifecycle_fini(&api->lifecycle);
    pack_fini(&api->ops);
    pack_fini(&api->public_ops);
}

struct model_summary api_health(const struct api *api)
{
    struct model_summary summary = models_summary(api->models);
    bool serves = api_phase(api) == PHASE_SERVING && worker_pool_has_worker(&api->supervisor->pool);

    summary.all_ready &= serves;
    summary.all_warm &= serves;
    return summary;
}

void api_reload(struct api *api)
{
    if (api_phase(api) < PHASE_DRAINING) {
        log_info("reloading");
        lifecycle_rescan(&api->lifecycle, false);
        rollout_begin(&api->supervisor->rollout);
    }
}

bool api_is_reloading(const struct api *api)
{
    return api->supervisor->rollout.running || api->lifecycle.rescan_ns != 0 ||
           api->lifecycle.retry_ns != 0;
}

bool api_is_settled(const struct api *api)
{
    return worker_pool_has_worker(&api->supervisor->pool) && !api_is_reloading(api) &&
           models_summary(api->models).loading == 0;
}

void api_count_refusal(struct api *api, const opd_error *error)
{
    count_answer(&api->scheduler->counters.unrouted, error->status, 0);
}

void api_redact(const struct api *api, const struct rpc_caller *caller, const char *token,
                opd_error *error)
{
    if (!access_is_admin(api->access, token, caller->admin)) {
        redact_text(api->scheduler->redaction, error->message);
    }
}
