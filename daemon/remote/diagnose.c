/* Tells why a worker's TLS handshake fails, by starting another that presents no certificate. */
#include <mbedtls/ssl.h>
#include <stdio.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/remote/credentials.h"
#include "daemon/remote/trunk.h"

enum {
    DIAGNOSIS_NS = 2000000000
};

/* A plain TCP connection, all of whose waits end by one deadline. */
struct probe {
    nng_aio *aio;
    nng_stream *stream;
    int64_t deadline_ns;
    bool saw_certificate;
};

static nng_aio *probe_aio(const struct probe *probe)
{
    int64_t left_ms = (probe->deadline_ns - clock_ns()) / NS_PER_MS;

    nng_aio_set_timeout(probe->aio, (nng_duration)(left_ms > 0 ? left_ms : 0));
    return probe->aio;
}

static int probe_move(struct probe *probe, void (*move)(nng_stream *, nng_aio *), nng_iov bytes)
{
    if (nng_aio_set_iov(probe->aio, 1, &bytes) != 0) {
        return MBEDTLS_ERR_SSL_CONN_EOF;
    }
    move(probe->stream, probe_aio(probe));
    nng_aio_wait(probe->aio);
    return nng_aio_result(probe->aio) ? MBEDTLS_ERR_SSL_CONN_EOF : (int)nng_aio_count(probe->aio);
}

static int probe_send(void *probe, const unsigned char *bytes, size_t size)
{
    return probe_move(probe, nng_stream_send, (nng_iov){(void *)bytes, size});
}

static int probe_receive(void *probe, unsigned char *bytes, size_t size)
{
    return probe_move(probe, nng_stream_recv, (nng_iov){bytes, size});
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the type is mbed TLS's */
static int on_certificate(void *probe, mbedtls_x509_crt *certificate, int depth, uint32_t *faults)
{
    (void)certificate;
    (void)depth;
    (void)faults;
    ((struct probe *)probe)->saw_certificate = true;
    return 0;
}

/* Returns what mbed TLS holds against the server's certificate, if it saw one. */
static uint32_t judge_server(struct probe *probe, const char *authority, const char *host)
{
    uint32_t faults = 0;
    mbedtls_ssl_context session;
    mbedtls_ssl_config config;
    mbedtls_x509_crt chain;
    mbedtls_x509_crl revoked;

    mbedtls_ssl_init(&session);
    mbedtls_ssl_config_init(&config);
    mbedtls_x509_crt_init(&chain);
    mbedtls_x509_crl_init(&revoked);
    (void)mbedtls_x509_crl_parse_file(&revoked, authority); /* there need be no list */
    if (!mbedtls_x509_crt_parse_file(&chain, authority) &&
        !mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_CLIENT, MBEDTLS_SSL_TRANSPORT_STREAM,
                                     MBEDTLS_SSL_PRESET_DEFAULT)) {
        mbedtls_ssl_conf_rng(&config, credentials_random, NULL);
        mbedtls_ssl_conf_ca_chain(&config, &chain, &revoked);
        mbedtls_ssl_conf_verify(&config, on_certificate, probe);
        if (!mbedtls_ssl_setup(&session, &config) && !mbedtls_ssl_set_hostname(&session, host)) {
            mbedtls_ssl_set_bio(&session, probe, probe_send, probe_receive, NULL);
            (void)mbedtls_ssl_handshake(&session);
            faults = mbedtls_ssl_get_verify_result(&session);
        }
    }
    mbedtls_ssl_free(&session);
    mbedtls_ssl_config_free(&config);
    mbedtls_x509_crl_free(&revoked);
    mbedtls_x509_crt_free(&chain);
    return faults;
}

static void describe(uint32_t faults, const struct credentials *credentials, const char *host,
                     opd_error *error)
{
    char text[256] = "";

    if (faults & MBEDTLS_X509_BADCERT_NOT_TRUSTED) {
        opd_error_set(error, OPD_PERMISSION_DENIED, "its certificate is not signed by the CA in %s",
                      credentials->authority);
    } else if (faults & MBEDTLS_X509_BADCERT_CN_MISMATCH) {
        opd_error_set(error, OPD_PERMISSION_DENIED,
                      "its certificate is for another host; expected the subjectAltName DNS:%s",
                      host);
    } else if (faults) {
        (void)mbedtls_x509_crt_verify_info(text, sizeof text, "", faults);
        opd_error_set(error, OPD_PERMISSION_DENIED, "its certificate is refused: %.*s",
                      (int)strcspn(text, "\n"), text);
    } else {
        opd_error_set(
            error, OPD_PERMISSION_DENIED,
            "it refuses the certificate %s, which the CA in its --ca must have signed and "
            "not revoked",
            credentials->certificate);
    }
}

void credentials_diagnose(const struct credentials *credentials, const char *url, const char *host,
                          opd_error *error)
{
    struct probe probe = {.deadline_ns = clock_ns() + DIAGNOSIS_NS};
    nng_stream_dialer *dialer = NULL;
    char plain[NNG_MAXADDRLEN];
    uint32_t faults = 0;

    (void)snprintf(plain, sizeof plain, "tcp://%s", url + strlen(TRUNK_SCHEME));
    if (!nng_aio_alloc(&probe.aio, NULL, NULL) && !nng_stream_dialer_alloc(&dialer, plain)) {
        nng_stream_dialer_dial(dialer, probe_aio(&probe));
        nng_aio_wait(probe.aio);
        if (nng_aio_result(probe.aio) == 0) {
            probe.stream = nng_aio_get_output(probe.aio, 0);
            faults = judge_server(&probe, credentials->authority, host);
            nng_stream_free(probe.stream);
        }
        nng_stream_dialer_free(dialer);
    }
    nng_aio_free(probe.aio);
    if (probe.saw_certificate) {
        describe(faults, credentials, host, error);
    } else {
        opd_error_set(error, OPD_UNAVAILABLE,
                      "it hung up before showing a certificate; is it an opd-worker?");
    }
}
