/* The certificate and the key with which HTTPS is served. A connection keeps those that it began
 * with, so they can be replaced at any time. Only the loop's thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_CERTIFICATE_H
#define SERVER_FRONTENDS_HTTP_CERTIFICATE_H

#include <gnutls/abstract.h>
#include <microhttpd.h>

#include "daemon/server/config/config.h"

struct certificate;

/* Reads --http-cert and --http-key, and releases what *certificate was. On failure, and without
 * those flags, it stays as it is. */
opd_status certificate_load(struct certificate **certificate, const struct config *config,
                            opd_error *error);

/* For a connection whose handshake has not begun. Release the result once that is closed. NULL if
 * memory is short, and the handshake then fails. */
struct certificate *certificate_present(struct certificate *certificate,
                                        struct MHD_Connection *connection);

void certificate_release(struct certificate *certificate); /* takes NULL */

/* For libmicrohttpd, which insists on a certificate of its own. It fails the handshake. */
gnutls_certificate_retrieve_function2 certificate_on_fallback;

#endif
