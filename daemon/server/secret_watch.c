#include "daemon/server/secret_watch.h"

#include "daemon/base/log.h"
#include "daemon/base/size.h"

enum {
    POLL_MS = 1000,
    SETTLE_MS = 250, /* lets a writer finish, so that the tokens which stay are never refused */
};

void secrets_reload(struct secret_watch *secrets)
{
    opd_error error;

    if (access_load(secrets->access, secrets->config, &error)) {
        log_error("%s; the %zu tokens that could be read hold", error.message,
                  secrets->access->count);
    }
    frontends_reload(secrets->frontends);
}

static void on_settled(uv_timer_t *timer)
{
    secrets_reload(timer->data);
}

static void on_change(uv_fs_poll_t *poll, int status, const uv_stat_t *before, const uv_stat_t *now)
{
    struct secret_watch *secrets = poll->data;

    (void)status;
    (void)before;
    (void)now;
    if (!uv_is_active((uv_handle_t *)&secrets->settle)) {
        log_info("a token file or the certificate has changed");
        (void)uv_timer_start(&secrets->settle, on_settled, SETTLE_MS, 0);
    }
}

opd_status secrets_watch(struct secret_watch *secrets, uv_loop_t *loop, opd_error *error)
{
    const struct config *config = secrets->config;

    const char *paths[COUNT_OF(secrets->polls)] = {config->token_file, config->admin_token_file,
                                                   config->http_cert,  config->http_key,
                                                   config->grpc_cert,  config->grpc_key};

    (void)uv_timer_init(loop, &secrets->settle);
    secrets->settle.data = secrets;
    uv_unref((uv_handle_t *)&secrets->settle);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        uv_fs_poll_t *poll = &secrets->polls[i];

        (void)uv_fs_poll_init(loop, poll);
        poll->data = secrets;
        uv_unref((uv_handle_t *)poll);
        int result = paths[i] ? uv_fs_poll_start(poll, on_change, paths[i], POLL_MS) : 0;
        if (result != 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot watch %s: %s", paths[i],
                            uv_strerror(result));
        }
    }
    return OPD_OK;
}
