/* The certificate and the key with which TLS is served. A connection keeps those that it began
 * with, so they can be replaced at any time. Only the loop's thread may call these. */
#ifndef SERVER_FRONTENDS_COMMON_CERTIFICATE_H
#define SERVER_FRONTENDS_COMMON_CERTIFICATE_H

#include <gnutls/abstract.h>

#include <opd/types.h>

#define TLS_PRIORITIES "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"

struct certificate;

/* Reads the two PEM files, and releases what *certificate was. On failure, and if
 * their paths are NULL, it stays as it is. */
opd_status certificate_load(struct certificate **certificate, const char *chain_path,
                            const char *key_path, opd_error *error);

/* Only reads them. */
opd_status certificate_check(const char *chain_path, const char *key_path, opd_error *error);

/* For a connection whose handshake has not begun. Release the result once that is closed. NULL if
 * memory is short, and the handshake then fails. */
struct certificate *certificate_present(struct certificate *certificate, gnutls_session_t session);

void certificate_release(struct certificate *certificate); /* takes NULL */

#endif
