#include "daemon/link/tls.h"

#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "proto/util/file.h"
#include "proto/util/text.h"

enum {
    LARGEST_FILE = 1 << 20
};

struct tls_credentials {
    gnutls_certificate_credentials_t gnutls;
    struct tls_files files;
    bool client;
};

struct tls_session {
    gnutls_session_t gnutls;
    const struct tls_credentials *credentials;
    const char *host;
    opd_error refusal; /* of the peer's certificate */
};

opd_status tls_parse_url(const char *url, struct tls_address *address, opd_error *error)
{
    bool secure = strncmp(url, TLS_SCHEME, strlen(TLS_SCHEME)) == 0;
    const char *start = url + (secure ? strlen(TLS_SCHEME) : 0);
    const char *colon = strrchr(start, ':');
    const char *digits = colon ? colon + 1 : "";
    size_t length = colon ? (size_t)(colon - start) : 0;
    bool bracketed = length > 2 && start[0] == '[' && start[length - 1] == ']';
    unsigned long port = strtoul(digits, NULL, 10);

    start += bracketed;
    length -= bracketed ? 2 : 0;
    if (!secure || length == 0 || length >= sizeof address->host || !digits[0] ||
        digits[strspn(digits, "0123456789")] || port > UINT16_MAX ||
        strcspn(start, bracketed ? "/@;[] " : ":/@;[] ") < length) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected " TLS_SCHEME "HOST:PORT, got \"%.200s\"", url);
    }
    memcpy(address->host, start, length);
    address->host[length] = '\0';
    (void)snprintf(address->port, sizeof address->port, "%u", (uint16_t)port);
    return OPD_OK;
}

/* Credentials. */

static opd_status read_pem(const char *what, const char *path, gnutls_datum_t *pem,
                           opd_error *error)
{
    char *text;
    size_t size;

    if (file_load(path, LARGEST_FILE, &text, &size, error)) {
        error->status = OPD_INVALID_ARGUMENT;
        return error_prefix(error, "the %s: ", what);
    }
    *pem = (gnutls_datum_t){(unsigned char *)text, (unsigned)size};
    return OPD_OK;
}

static bool pem_has(const gnutls_datum_t *pem, const char *label)
{
    return pem->data && strstr((const char *)pem->data, label);
}

static const char *purpose_of(bool client)
{
    return client ? GNUTLS_KP_TLS_WWW_CLIENT : GNUTLS_KP_TLS_WWW_SERVER;
}

/* The peer would refuse such a certificate, but could not say why here. */
static opd_status check_use(gnutls_x509_crt_t certificate, const char *path, bool client,
                            opd_error *error)
{
    time_t until = gnutls_x509_crt_get_expiration_time(certificate);
    time_t from = gnutls_x509_crt_get_activation_time(certificate);
    bool expired = until < time(NULL);
    struct tm date = {0};
    char text[32];

    if (expired || from > time(NULL)) {
        (void)gmtime_r(expired ? &until : &from, &date);
        (void)strftime(text, sizeof text, "%Y-%m-%d %H:%M", &date);
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the certificate %s %s %s UTC", path,
                        expired ? "expired at" : "is not valid before", text);
    }
    if (!gnutls_x509_crt_check_key_purpose(certificate, purpose_of(client), 0)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the certificate %s is not for %s: its extendedKeyUsage lacks %s", path,
                        client ? "a daemon" : "a worker", client ? "clientAuth" : "serverAuth");
    }
    return OPD_OK;
}

static opd_status set_key(struct tls_credentials *credentials, const gnutls_datum_t *chain,
                          const gnutls_datum_t *key, opd_error *error)
{
    const struct tls_files *files = &credentials->files;
    int result =
        gnutls_certificate_set_x509_key_mem(credentials->gnutls, chain, key, GNUTLS_X509_FMT_PEM);

    if (result == GNUTLS_E_CERTIFICATE_KEY_MISMATCH) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the key %s does not belong to the certificate %s", files->key,
                        files->certificate);
    }
    if (result < 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s %s", files->key,
                        pem_has(key, "ENCRYPTED")
                            ? "is encrypted; expected a key without a passphrase"
                            : "is not a PEM private key");
    }
    return OPD_OK;
}

static opd_status set_identity(struct tls_credentials *credentials, const gnutls_datum_t *chain,
                               const gnutls_datum_t *key, opd_error *error)
{
    const char *path = credentials->files.certificate;
    gnutls_x509_crt_t own = NULL;
    opd_status status;

    if (gnutls_x509_crt_init(&own) < 0 ||
        gnutls_x509_crt_import(own, chain, GNUTLS_X509_FMT_PEM) < 0) {
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is not a PEM certificate", path);
    } else {
        status = set_key(credentials, chain, key, error);
        status = status ? status : check_use(own, path, credentials->client, error);
    }
    gnutls_x509_crt_deinit(own);
    return status;
}

/* The file may also hold lists of revoked certificates. */
static opd_status set_authority(struct tls_credentials *credentials, const gnutls_datum_t *pem,
                                opd_error *error)
{
    const char *path = credentials->files.authority;

    if (gnutls_certificate_set_x509_trust_mem(credentials->gnutls, pem, GNUTLS_X509_FMT_PEM) <= 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is not a PEM certificate", path);
    }
    if (pem_has(pem, "-----BEGIN X509 CRL-----") &&
        gnutls_certificate_set_x509_crl_mem(credentials->gnutls, pem, GNUTLS_X509_FMT_PEM) <= 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the revocation list in %s is damaged", path);
    }
    return OPD_OK;
}

struct tls_credentials *tls_credentials_load(const struct tls_files *files, bool client,
                                             opd_error *error)
{
    struct tls_credentials *credentials = calloc(1, sizeof *credentials);
    gnutls_datum_t chain = {0};
    gnutls_datum_t key = {0};
    gnutls_datum_t authority = {0};

    if (!credentials || gnutls_certificate_allocate_credentials(&credentials->gnutls) < 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "out of memory");
        free(credentials);
        return NULL;
    }
    credentials->files = *files;
    credentials->client = client;
    if (read_pem("certificate", files->certificate, &chain, error) ||
        read_pem("key", files->key, &key, error) ||
        read_pem("CA certificate", files->authority, &authority, error) ||
        set_identity(credentials, &chain, &key, error) ||
        set_authority(credentials, &authority, error)) {
        tls_credentials_free(credentials);
        credentials = NULL;
    }
    if (key.data) {
        explicit_bzero(key.data, key.size);
    }
    free(chain.data);
    free(key.data);
    free(authority.data);
    return credentials;
}

void tls_credentials_free(struct tls_credentials *credentials)
{
    if (credentials) {
        gnutls_certificate_free_credentials(credentials->gnutls);
        free(credentials);
    }
}

/* Sessions. */

/* An address may be written as an IP: name or as a DNS: name. */
static bool names_host(gnutls_session_t gnutls, const char *host)
{
    const gnutls_datum_t *chain = gnutls_certificate_get_peers(gnutls, NULL);
    gnutls_x509_crt_t peer = NULL;
    bool named =
        chain && gnutls_x509_crt_init(&peer) == 0 &&
        gnutls_x509_crt_import(peer, chain, GNUTLS_X509_FMT_DER) == 0 &&
        (gnutls_x509_crt_check_hostname2(peer, host, 0) ||
         gnutls_x509_crt_check_hostname2(peer, host, GNUTLS_VERIFY_DO_NOT_ALLOW_IP_MATCHES));

    gnutls_x509_crt_deinit(peer);
    return named;
}

static opd_status check_peer(const struct tls_session *session, opd_error *error)
{
    const struct tls_credentials *credentials = session->credentials;
    gnutls_typed_vdata_st purpose = {GNUTLS_DT_KEY_PURPOSE_OID,
                                     (unsigned char *)purpose_of(!credentials->client), 0};
    gnutls_datum_t text = {0};
    unsigned faults;

    if (gnutls_certificate_verify_peers(session->gnutls, &purpose, 1, &faults) < 0) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED, "it shows no readable certificate");
    }
    if (faults & (GNUTLS_CERT_SIGNER_NOT_FOUND | GNUTLS_CERT_SIGNATURE_FAILURE)) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "its certificate is not signed by the CA in %s",
                        credentials->files.authority);
    }
    if (faults) {
        (void)gnutls_certificate_verification_status_print(faults, GNUTLS_CRT_X509, &text, 0);
        opd_error_set(error, OPD_PERMISSION_DENIED, "its certificate is refused: %s",
                      text.data ? (const char *)text.data : "out of memory");
        gnutls_free(text.data);
        return OPD_PERMISSION_DENIED;
    }
    if (credentials->client && !names_host(session->gnutls, session->host)) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "its certificate is for another host; expected the subjectAltName DNS:%s",
                        session->host);
    }
    return OPD_OK;
}

static int on_certificate(gnutls_session_t gnutls)
{
    struct tls_session *session = gnutls_session_get_ptr(gnutls);

    return check_peer(session, &session->refusal) ? GNUTLS_E_CERTIFICATE_ERROR : 0;
}

struct tls_session *tls_session_new(const struct tls_credentials *credentials, const char *host)
{
    struct tls_session *session = calloc(1, sizeof *session);
    unsigned side = credentials->client ? GNUTLS_CLIENT | GNUTLS_FORCE_CLIENT_CERT : GNUTLS_SERVER;

    if (!session || gnutls_init(&session->gnutls, side | GNUTLS_NONBLOCK | GNUTLS_NO_SIGNAL |
                                                      GNUTLS_NO_TICKETS) < 0) {
        free(session);
        return NULL;
    }
    if (gnutls_set_default_priority_append(session->gnutls, "-VERS-TLS1.0:-VERS-TLS1.1", NULL, 0) ||
        gnutls_credentials_set(session->gnutls, GNUTLS_CRD_CERTIFICATE, credentials->gnutls)) {
        tls_session_free(session);
        return NULL;
    }
    session->credentials = credentials;
    session->host = host;
    if (!credentials->client) {
        gnutls_certificate_server_set_request(session->gnutls, GNUTLS_CERT_REQUIRE);
    }
    gnutls_session_set_ptr(session->gnutls, session);
    gnutls_session_set_verify_function(session->gnutls, on_certificate);
    gnutls_handshake_set_timeout(session->gnutls, 0); /* the connection has its own */
    return session;
}

void tls_session_free(struct tls_session *session)
{
    if (session) {
        gnutls_deinit(session->gnutls);
        free(session);
    }
}

static opd_status explain_alert(const struct tls_session *session, opd_error *error)
{
    const struct tls_credentials *credentials = session->credentials;
    gnutls_alert_description_t alert = gnutls_alert_get(session->gnutls);
    const char *name = gnutls_alert_get_name(alert);

    if (alert < GNUTLS_A_BAD_CERTIFICATE || alert > GNUTLS_A_ACCESS_DENIED) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED, "it sent the TLS alert \"%s\"",
                        name ? name : "?");
    }
    return OPD_FAIL(error, OPD_PERMISSION_DENIED, "it refuses the certificate %s, %s",
                    credentials->files.certificate,
                    credentials->client
                        ? "which the CA in its --ca must have signed and not revoked"
                        : "and its own log says why");
}

/* For a result that is no success. What is not fatal is tried again, as if it would block. */
static opd_status explain(const struct tls_session *session, int result, opd_error *error)
{
    if (result == 0 || result == GNUTLS_E_PREMATURE_TERMINATION || result == GNUTLS_E_PULL_ERROR ||
        result == GNUTLS_E_PUSH_ERROR || result == GNUTLS_E_INVALID_SESSION) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the connection was closed");
    }
    if (!gnutls_error_is_fatal(result)) {
        return OPD_OK;
    }
    if (result == GNUTLS_E_FATAL_ALERT_RECEIVED) {
        return explain_alert(session, error);
    }
    (void)gnutls_alert_send_appropriate(session->gnutls, result);
    if (session->refusal.status) {
        *error = session->refusal;
        return error->status;
    }
    return OPD_FAIL(error, OPD_PERMISSION_DENIED, "TLS reports: %s", gnutls_strerror(result));
}

opd_status tls_handshake(struct tls_session *session, int descriptor, bool *done, opd_error *error)
{
    gnutls_transport_set_int(session->gnutls, descriptor);
    int result = gnutls_handshake(session->gnutls);

    *done = result == 0;
    return *done ? OPD_OK : explain(session, result, error);
}

opd_status tls_read(struct tls_session *session, void *data, size_t size, size_t *done,
                    opd_error *error)
{
    ssize_t result = gnutls_record_recv(session->gnutls, data, size);

    *done = result > 0 ? (size_t)result : 0;
    return result > 0 ? OPD_OK : explain(session, (int)result, error);
}

opd_status tls_write(struct tls_session *session, const void *data, size_t size, size_t *done,
                     opd_error *error)
{
    ssize_t result = gnutls_record_send(session->gnutls, data, size);

    *done = result > 0 ? (size_t)result : 0;
    return result > 0 ? OPD_OK : explain(session, (int)result, error);
}

bool tls_wants_to_write(const struct tls_session *session)
{
    return gnutls_record_get_direction(session->gnutls) == 1;
}
