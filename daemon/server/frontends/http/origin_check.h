/* Keeps web pages from using a daemon that asks for no token.
 *
 * A browser names the page's site in `Origin`. A page whose own name was made to resolve to this
 * machine is of the same site, but then `Host` has that name. */
#ifndef SERVER_FRONTENDS_HTTP_ORIGIN_CHECK_H
#define SERVER_FRONTENDS_HTTP_ORIGIN_CHECK_H

#include "daemon/server/config/config.h"

/* `host` and `origin` are the headers, or NULL. A listener beyond loopback may have any name. */
opd_status origin_check(const struct config *config, bool on_loopback, const char *host,
                        const char *origin, opd_error *error);

#endif
