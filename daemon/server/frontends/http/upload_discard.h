/* Discards the rest of an upload that has had its response. libmicrohttpd closes such a connection,
 * and a client that writes its whole body before it reads would see a reset in place of the
 * response.
 */
#ifndef SERVER_FRONTENDS_HTTP_UPLOAD_DISCARD_H
#define SERVER_FRONTENDS_HTTP_UPLOAD_DISCARD_H

#include "daemon/server/frontends/common/frontend.h"

LIST_HEAD(upload_discards, upload_discard);

/* Reads from a duplicate of the socket until the client closes or stalls, or its slot is needed. */
void upload_discard_start(struct upload_discards *all, struct frontend *frontend, int descriptor);

void upload_discards_close(struct upload_discards *all);

#endif
