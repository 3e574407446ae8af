#include "daemon/server/frontends/common/certificate.h"

#include <errno.h>
#include <stdio.h>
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

static opd_status read_files(struct certificate *certificate, const char *chain_path,
                             const char *key_path, opd_error *error)
{
    gnutls_datum_t chain = {0};
    gnutls_datum_t key = {0};
    opd_status status = pem_read(chain_path, &chain, error);

    status = status ? status : pem_read(key_path, &key, error);
    int result = status ? 0
                        : gnutls_certificate_set_x509_key_mem(certificate->credentials, &chain,
                                                              &key, GNUTLS_X509_FMT_PEM);
    pem_free(&chain);
    pem_free(&key);
    if (result == GNUTLS_E_CERTIFICATE_KEY_MISMATCH) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s is not the key of the first certificate in %s", key_path, chain_path);
    }
    if (result < 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "for TLS, %s must be a certificate and %s its key, both in PEM and with "
                        "no passphrase (%s)",
                        chain_path, key_path, gnutls_strerror(result));
    }
    return status;
}

opd_status certificate_load(struct certificate **certificate, const char *chain_path,
                            const char *key_path, opd_error *error)
{
    if (!chain_path) {
        return OPD_OK;
    }
    struct certificate *next = malloc(sizeof *next);
    if (!next || gnutls_certificate_allocate_credentials(&next->credentials) != 0) {
        free(next);
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    next->holders = 1;
    opd_status status = read_files(next, chain_path, key_path, error);
    certificate_release(status ? next : *certificate);
    *certificate = status ? *certificate : next;
    return status;
}

opd_status certificate_check(const char *chain_path, const char *key_path, opd_error *error)
{
    struct certificate *certificate = NULL;
    opd_status status = certificate_load(&certificate, chain_path, key_path, error);

    certificate_release(certificate);
    return status;
}

struct certificate *certificate_present(struct certificate *certificate, gnutls_session_t session)
{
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
