/* Checks a request's token, which is in a header or, for DeepStack's API, in the body's form.
 *
 * A body that is read for its token is bounded, and so are all such bodies together, so that those
 * who have no token cannot spend the budget of those who do. */
#ifndef SERVER_FRONTENDS_HTTP_AUTHORIZATION_H
#define SERVER_FRONTENDS_HTTP_AUTHORIZATION_H

#include "daemon/server/frontends/http/exchange.h"

/* It may succeed by setting exchange->awaits_key. The other two do nothing without that. */
exchange_step authorize_by_headers;

/* After each piece of the body, which had `added` bytes. */
opd_status authorize_by_form_start(struct http_exchange *exchange, size_t added, opd_error *error);

/* Once the body is whole. */
exchange_step authorize_by_form;

#endif
