#include "daemon/server/frontends/http/authorization.h"

#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/oip/fields.h"

enum {
    FORM_START = 4 << 10, /* a key in these bytes is checked as soon as it has come */
    MOST_UNCHECKED = 8 << 20,
    UNCHECKED_SHARE = 8, /* all such bodies get one part in so many of the budget */
};

static opd_status check_token(struct http_exchange *exchange, opd_error *error)
{
    struct rpc_caller *caller = &exchange->peer->caller;
    enum access_right right = exchange->target.route->right;
    opd_status status =
        access_check(exchange->api->access, right, exchange->token, caller->admin, error);

    if (status == OPD_OK && right != RIGHT_NONE) {
        caller->authorized = true;
        connection_slot_update(&exchange->peer->slot, CONNECTION_BUSY);
    }
    return status;
}

opd_status authorize_by_headers(struct http_exchange *exchange, opd_error *error)
{
    if (bearer_token_read(exchange_header(exchange, "Authorization"), &exchange->token, error)) {
        return error->status;
    }
    if (exchange->peer->surplus && exchange->target.route->right != RIGHT_NONE) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "the daemon is at its limit of %zu connections (--max-connections); retry "
                        "later",
                        exchange->api->config->max_connections);
    }
    opd_status status = check_token(exchange, error);
    exchange->awaits_key = status == OPD_PERMISSION_DENIED && exchange->target.is_deepstack &&
                           !exchange_header(exchange, "Content-Encoding");
    if (!exchange->awaits_key) {
        return status;
    }
    return error->status = OPD_OK;
}

/* Does nothing if the first `size` bytes have no key. */
static opd_status check_key(struct http_exchange *exchange, size_t size, opd_error *error)
{
    char key[FORM_MAX_TEXT + 1];

    if (!form_take_key(exchange_header(exchange, "Content-Type"), exchange->body.data, size, key)) {
        return OPD_OK;
    }
    exchange->awaits_key = false;
    free(exchange->token);
    exchange->token = strdup(key);
    if (!exchange->token) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    if (check_token(exchange, error)) {
        exchange->error_code = MHD_HTTP_UNAUTHORIZED;
        return OPD_FAIL(error, OPD_PERMISSION_DENIED, "api_key is not one of this daemon's tokens");
    }
    return OPD_OK;
}

static size_t count_unchecked(const struct http *http)
{
    size_t bytes = 0;

    FOR_EACH_IN_LIST (peer, &http->peers, link) {
        const struct http_exchange *exchange = peer->exchange;

        bytes += exchange && exchange->awaits_key ? exchange->body.capacity : 0;
    }
    return bytes;
}

opd_status authorize_by_form_start(struct http_exchange *exchange, size_t added, opd_error *error)
{
    const struct body_buffer *body = &exchange->body;

    if (exchange->awaits_key && body->size - added < FORM_START &&
        form_is_multipart(exchange_header(exchange, "Content-Type")) &&
        check_key(exchange, size_min(body->size, FORM_START), error)) {
        return error->status;
    }
    if (!exchange->awaits_key) {
        return OPD_OK;
    }
    if (body->size > MOST_UNCHECKED) {
        exchange->error_code = MHD_HTTP_UNAUTHORIZED;
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "a form of more than %d bytes must begin with its api_key", MOST_UNCHECKED);
    }
    if (body->capacity == exchange->unchecked_bytes) {
        return OPD_OK;
    }
    exchange->unchecked_bytes = body->capacity;
    if (count_unchecked(exchange->peer->http) >
        exchange->api->config->max_memory_bytes / UNCHECKED_SHARE) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "forms that have not yet shown a token have taken their share of "
                        "--max-memory-bytes; send api_key before the image, or retry later");
    }
    return OPD_OK;
}

opd_status authorize_by_form(struct http_exchange *exchange, opd_error *error)
{
    if (exchange->awaits_key && check_key(exchange, exchange->body.size, error)) {
        return error->status;
    }
    if (exchange->awaits_key) {
        exchange->error_code = MHD_HTTP_UNAUTHORIZED;
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "this daemon needs a token; send it as the form's api_key");
    }
    return OPD_OK;
}
