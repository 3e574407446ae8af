#include "daemon/remote/dial.h"

#include <inttypes.h>

#include "daemon/base/clock.h"

static opd_status prepare(const char *url, const struct credentials *credentials,
                          char host[static NNG_MAXADDRLEN], nng_tls_config **config,
                          opd_error *error)
{
    uint16_t port;

    if (trunk_parse_url(url, host, &port, error)) {
        return error->status;
    }
    if (port == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s: expected a port from 1 to 65535", url);
    }
    return credentials_load(credentials, host, config, error);
}

opd_status dial_check(const char *url, const struct credentials *credentials, opd_error *error)
{
    char host[NNG_MAXADDRLEN];
    nng_tls_config *config = NULL;
    opd_status status = prepare(url, credentials, host, &config, error);

    if (!status) {
        nng_tls_config_free(config);
    }
    return status;
}

static int await_connection(const struct dial *dial, nng_stream_dialer *dialer, nng_stream **stream)
{
    int64_t deadline_ns = clock_ns() + dial->timeout_ms * NS_PER_MS;
    struct pending dialing;
    int result = NNG_ENOMEM;
    sem_t bell;

    (void)sem_init(&bell, 0, 0);
    if (pending_init(&dialing, &bell)) {
        nng_stream_dialer_dial(dialer, pending_begin(&dialing));
        while (!dialing.done) {
            bell_wait(&bell);
            if (*dial->cancel || clock_ns() > deadline_ns) {
                nng_aio_abort(dialing.aio, NNG_ETIMEDOUT);
            }
        }
        result = nng_aio_result(dialing.aio);
        *stream = result ? NULL : nng_aio_get_output(dialing.aio, 0);
    }
    pending_fini(&dialing);
    (void)sem_destroy(&bell);
    return result;
}

/* The handshake comes with the first bytes. */
static opd_status connect_to(const struct dial *dial, nng_tls_config *config, nng_stream **stream,
                             opd_error *error)
{
    nng_stream_dialer *dialer;

    int result = nng_stream_dialer_alloc(&dialer, dial->url);
    if (result == 0) {
        result = nng_stream_dialer_set_ptr(dialer, NNG_OPT_TLS_CONFIG, config);
        result = result ? result : await_connection(dial, dialer, stream);
        nng_stream_dialer_free(dialer);
    }
    if (result) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot connect: %s",
                        result == NNG_EADDRINVAL ? "the host's name is not known"
                                                 : nng_strerror(result));
    }
    return OPD_OK;
}

static opd_status greet(const struct dial *dial, struct trunk *trunk, bool *hung_up,
                        opd_error *error)
{
    struct letter *letter = NULL;

    trunk_post(trunk, letter_from_bytes(dial->greeting.data, dial->greeting.size));
    while (!letter) {
        if (*dial->cancel) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "opd hung up");
        }
        opd_status status = trunk_receive(trunk, &letter, error);
        if (status == OPD_DEADLINE_EXCEEDED) {
            return OPD_FAIL(error, OPD_UNAVAILABLE,
                            "it did not answer within %" PRId64 " ms; is another opd using it?",
                            dial->timeout_ms);
        }
        if (status) {
            *hung_up = status == OPD_UNAVAILABLE;
            return status;
        }
    }
    opd_status status = trunk_check_greeting(letter, "it", "this opd", error);
    letter_free(letter);
    return status;
}

opd_status dial_worker(const struct dial *dial, struct trunk *trunk, opd_error *error)
{
    char host[NNG_MAXADDRLEN];
    nng_tls_config *config = NULL;
    nng_stream *stream = NULL;
    bool hung_up = false;

    if (prepare(dial->url, &dial->credentials, host, &config, error)) {
        return error->status;
    }
    opd_status status = connect_to(dial, config, &stream, error);
    nng_tls_config_free(config);
    if (status || trunk_init(trunk, stream, dial->timeout_ms, true, error)) {
        return error->status;
    }
    if (!greet(dial, trunk, &hung_up, error)) {
        return OPD_OK;
    }
    trunk_fini(trunk);
    if (hung_up) {
        credentials_diagnose(&dial->credentials, dial->url, host, error);
    }
    return error->status;
}
