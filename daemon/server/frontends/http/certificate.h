/* The certificate and the key with which HTTPS is served. A connection keeps those that it began
 * with, so they can be replaced at any time. Only the loop's thread may call these. */
#ifndef SERVER_HTTP_IDENTITY_H
#define SERVER_HTTP_IDENTITY_H

#include <gnutls/abstract.h>
#include <microhttpd.h>

#include "daemon/server/config/config.h"

struct identity;

/* Reads --http-cert and --http-key, and releases what *identity was. On failure, and without those
 * flags, it stays as it is. */
opd_status identity_load(struct identity **identity, const struct config *config, opd_error *error);

/* For a connection whose handshake has not begun. Release the result once that is closed. NULL if
 * memory is short, and the handshake then fails. */
struct identity *identity_present(struct identity *identity, struct MHD_Connection *connection);

void identity_release(struct identity *identity); /* takes NULL */

/* For libmicrohttpd, which insists on a certificate of its own. It fails the handshake. */
gnutls_certificate_retrieve_function2 identity_on_fallback;

#endif
