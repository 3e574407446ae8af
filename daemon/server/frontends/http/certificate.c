#include "daemon/server/frontends/http/certificate.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    LONGEST_PEM = 1 << 20,
};

struct certificate {
    gnutls_certificate_credentials_t credentials;
    size_t holders;
};

/* Pass *pem to pem_free() whatever the result. */
static opd_status pem_read(const char *path, gnutls_datum_t *pem, opd_error *error)
{
    FILE *file = fopen(path, "re");
    int failure = file ? 0 : errno;

    if (file) {
        pem->data = malloc(LONGEST_PEM);
        pem->size = pem->data ? (unsigned)fread(pem->data, 1, LONGEST_PEM, file) : 0;
        failure = !pem->data ? ENOMEM : pem->size == LONGEST_PEM ? EFBIG : ferror(file) ? errno : 0;
        (void)fclose(file);
    }
    if (failure) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "cannot read %s: %s", path, strerror(failure));
    }
    return OPD_OK;
}

static void pem_free(gnutls_datum_t *pem)
{
    if (pem->data) {
        explicit_bzero(pem->data, pem->size);
        free(pem->data);
    }
}

static opd_status read_files(struct certificate *certificate, const struct config *config,
                             opd_error *error)
{
    gnutls_datum_t chain = {0};
    gnutls_datum_t key = {0};
    opd_status status = pem_read(config->http_cert, &chain, error);

    status = status ? status : pem_read(config->http_key, &key, error);
    int result = status ? 0
                        : gnutls_certificate_set_x509_key_mem(certificate->credentials, &chain,
                                                              &key, GNUTLS_X509_FMT_PEM);
    pem_free(&chain);
    pem_free(&key);
    if (result == GNUTLS_E_CERTIFICATE_KEY_MISMATCH) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s is not the key of the first certificate in %s", config->http_key,
                        config->http_cert);
    }
    if (result < 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "for HTTPS, %s must be a certificate and %s its key, both in PEM and with "
                        "no passphrase (%s)",
                        config->http_cert, config->http_key, gnutls_strerror(result));
    }
    return status;
}

opd_status certificate_load(struct certificate **certificate, const struct config *config,
                            opd_error *error)
{
    if (!config->http_cert) {
        return OPD_OK;
    }
    struct certificate *next = malloc(sizeof *next);
    if (!next || gnutls_certificate_allocate_credentials(&next->credentials) != 0) {
        free(next);
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    next->holders = 1;
    opd_status status = read_files(next, config, error);
    certificate_release(status ? next : *certificate);
    *certificate = status ? *certificate : next;
    return status;
}

struct certificate *certificate_present(struct certificate *certificate,
                                        struct MHD_Connection *connection)
{
    gnutls_session_t session =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;

    if (gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, certificate->credentials) != 0) {
        return NULL;
    }
    certificate->holders++;
    return certificate;
}

void certificate_release(struct certificate *certificate)
{
    if (certificate && --certificate->holders == 0) {
        gnutls_certificate_free_credentials(certificate->credentials);
        free(certificate);
    }
}

int certificate_on_fallback(gnutls_session_t session, const gnutls_datum_t *authorities,
                            int authority_count, const gnutls_pk_algorithm_t *algorithms,
                            int algorithm_count, gnutls_pcert_st **chain, unsigned *length,
                            gnutls_privkey_t *key)
{
    (void)session;
    (void)authorities;
    (void)authority_count;
    (void)algorithms;
    (void)algorithm_count;
    *chain = NULL;
    *length = 0;
    *key = NULL;
    return -1;
}
