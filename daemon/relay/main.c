/* opd-relay: what `opd-worker --listen tls+tcp://...` becomes, once it has checked its flags.
 *
 *     opd ══TLS══▶ listener ─▶ session ──ipc──▶ an ordinary opd-worker
 *                                 └─▶ model_download ─▶ model_store
 *
 * It holds the TLS key, and so loads no plugin and parses no model. Each connection gets a new
 * worker process, which ends with it. So a crash or a hang costs one connection, and an opd that
 * returns finds nothing left over. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/relay/listener.h"
#include "daemon/relay/session.h"

/* The command line, which only opd-worker writes. */
enum {
    WORD_URL = 1,
    WORD_CERTIFICATE,
    WORD_KEY,
    WORD_AUTHORITY,
    WORD_STATE_FOLDER, /* empty for the default */
    WORD_MAX_STORE_BYTES,
    WORD_LOG_LEVEL,
    WORD_WORKER, /* the program, and then its flags */
};

static const int caught_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct relay {
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(caught_signals)];
    struct tls_files files;
    struct model_store store;
    struct relay_listener listener;
    struct relay_session session;
    bool stopping;
    bool reloading;
};

static void reload(struct relay *relay)
{
    opd_error error;
    struct tls_credentials *credentials = tls_credentials_load(&relay->files, false, &error);

    quarantine_clear(&relay->session.quarantine);
    if (!credentials) {
        log_error("the old certificates stay in use: %s", error.message);
        return;
    }
    tls_credentials_free(relay->listener.credentials);
    relay->listener.credentials = credentials;
    log_info("the certificates were read again");
}

/* Signals take effect between two connections. */
static void on_idle(void *context)
{
    struct relay *relay = context;

    relay_listener_stop(&relay->listener);
    if (relay->stopping) {
        uv_stop(&relay->loop);
        return;
    }
    if (relay->reloading) {
        relay->reloading = false;
        reload(relay);
    }
    relay_listener_start(&relay->listener);
}

static void on_signal(uv_signal_t *signal, int number)
{
    struct relay *relay = signal->data;

    relay->reloading |= number == SIGHUP;
    relay->stopping |= number != SIGHUP;
    if (relay_session_is_active(&relay->session)) {
        relay_session_leave(&relay->session);
    } else {
        on_idle(relay);
    }
}

/* Workers on one machine differ in their ports, and so get a folder each. */
static opd_status default_state_folder(char path[static PATH_MAX], const char *port,
                                       opd_error *error)
{
    const char *state_home = getenv("XDG_STATE_HOME");
    bool has_state_home = state_home && state_home[0] == '/';
    const char *home = has_state_home ? state_home : getenv("HOME");

    if (!home || home[0] != '/') {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "HOME is not set, so --state-dir is needed");
    }
    (void)snprintf(path, PATH_MAX, "%s%s/opd/worker-%s", home,
                   has_state_home ? "" : "/.local/state", port);
    return OPD_OK;
}

/* Workers run this very file, even after an upgrade has replaced it. Its descriptor lies above
 * those that a worker is given. */
static opd_status pin_program(const char *program, char *path, size_t capacity, opd_error *error)
{
    int opened = open(program, O_PATH | O_CLOEXEC);
    int descriptor = opened < 0 ? -1 : fcntl(opened, F_DUPFD_CLOEXEC, LINK_FD_PARENT + 1);

    if (descriptor < 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot open %s: %s", program, strerror(errno));
    }
    (void)close(opened);
    (void)snprintf(path, capacity, "/proc/self/fd/%d", descriptor);
    return OPD_OK;
}

static opd_status catch_signals(struct relay *relay, opd_error *error)
{
    int result = uv_loop_init(&relay->loop);

    for (size_t i = 0; result == 0 && i < COUNT_OF(caught_signals); i++) {
        relay->signals[i].data = relay;
        result = uv_signal_init(&relay->loop, &relay->signals[i]);
        result =
            result ? result : uv_signal_start(&relay->signals[i], on_signal, caught_signals[i]);
    }
    if (result != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start the loop: %s", uv_strerror(result));
    }
    return OPD_OK;
}

static opd_status run(struct relay *relay, char **words, size_t max_store_bytes, opd_error *error)
{
    static char program[64];
    const char *folder = words[WORD_STATE_FOLDER];
    char default_folder[PATH_MAX];
    struct tls_address address;

    relay->files =
        (struct tls_files){words[WORD_CERTIFICATE], words[WORD_KEY], words[WORD_AUTHORITY]};
    relay->listener = (struct relay_listener){.url = words[WORD_URL], .session = &relay->session};
    relay->session = (struct relay_session){.program = program,
                                            .words = &words[WORD_WORKER],
                                            .store = &relay->store,
                                            .ended = on_idle,
                                            .context = relay,
                                            .deadline.data = &relay->session};
    if (catch_signals(relay, error) || tls_parse_url(words[WORD_URL], &address, error)) {
        return error->status;
    }
    relay->listener.credentials = tls_credentials_load(&relay->files, false, error);
    if (!relay->listener.credentials ||
        (!folder[0] && default_state_folder(default_folder, address.port, error)) ||
        pin_program(words[WORD_WORKER], program, sizeof program, error) ||
        model_store_init(&relay->store, folder[0] ? folder : default_folder, max_store_bytes,
                         error) ||
        relay_listener_open(&relay->listener, &relay->loop, &address, error)) {
        return error->status;
    }
    (void)uv_timer_init(&relay->loop, &relay->session.deadline);
    relay_listener_start(&relay->listener);
    (void)uv_run(&relay->loop, UV_RUN_DEFAULT);
    return OPD_OK;
}

int main(int count, char **words)
{
    static struct relay relay;
    opd_log_level log_level = OPD_LOG_INFO;
    size_t max_store_bytes;
    opd_error error;

    /* Users know it by this name, in the log and in lists of processes. */
    (void)prctl(PR_SET_NAME, "opd-worker");
    (void)signal(SIGPIPE, SIG_IGN);
    bool valid = count > WORD_WORKER && log_level_from_name(words[WORD_LOG_LEVEL], &log_level) &&
                 number_count(words[WORD_MAX_STORE_BYTES], 0, PTRDIFF_MAX, &max_store_bytes);
    log_init("opd-worker", log_level);
    if (!valid) {
        log_error("opd-relay is a part of opd-worker; see opd-worker --help");
        return 2;
    }
    opd_status status = run(&relay, words, max_store_bytes, &error);
    if (status) {
        log_error("%s", error.message);
    }
    return status == OPD_INVALID_ARGUMENT ? 2 : status != OPD_OK;
}
