#include "daemon/server/frontends/http/request.h"

#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/api/admission.h"
#include "daemon/server/frontends/http/authorization.h"
#include "daemon/server/frontends/http/origin_check.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/http/router.h"
#include "proto/util/text.h"

enum {
    LONG_BODY = 64 << 10,
};

static opd_status check_body(struct http_exchange *exchange, opd_error *error)
{
    size_t limit = exchange->api->config->max_message_bytes;
    opd_status status = exchange_header_size(exchange, "Content-Length", &exchange->length, error);

    if (exchange_header(exchange, "Transfer-Encoding")) {
        exchange->length = SIZE_MAX;
    }
    if (status == OPD_OK && exchange->length != SIZE_MAX && exchange->length > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the body has %zu bytes; the limit is %zu (--max-message-bytes)",
                        exchange->length, limit);
    }
    return status
               ? status
               : coding_of_body("Content-Encoding", exchange_header(exchange, "Content-Encoding"),
                                &exchange->coding, error);
}

/* A full queue is no reason to take in a big body. */
static opd_status check_queue(struct http_exchange *exchange, opd_error *error)
{
    const struct http_target *target = &exchange->target;

    exchange->counted = target->route->infers && target->model && !exchange->awaits_key &&
                        exchange->length > LIGHT_TEXT &&
                        admission_precheck(exchange->api, &exchange->peer->caller, target->model,
                                           target->version, error) != OPD_OK;
    return exchange->counted ? error->status : OPD_OK;
}

/* Only health is open to pages. */
static opd_status check_origin(const struct http_exchange *exchange, opd_error *error)
{
    const struct api *api = exchange->api;
    const struct http_route *route = exchange->target.route;

    if (api->access->needs_token || (route && route->right == RIGHT_NONE)) {
        return OPD_OK;
    }
    return origin_check(api->config, !exchange->peer->exposed, exchange_header(exchange, "Host"),
                        exchange_header(exchange, "Origin"), error);
}

static void receive_headers(struct http_exchange *exchange, const char *method, const char *path)
{
    opd_error *error = &exchange->error;
    opd_status status = route_find(method, path, &exchange->target, error);
    const struct http_route *route = exchange->target.route;

    if (exchange->peer->http->only_metrics && !(route && route->serve == serve_metrics)) {
        route = exchange->target.route = NULL;
        status = OPD_FAIL(error, OPD_NOT_FOUND, "this port serves only /metrics (--metrics)");
    }
    if (check_origin(exchange, error) != OPD_OK) {
        exchange_fail(exchange);
        return;
    }
    status = status ? status : authorize_by_headers(exchange, error);
    status = status ? status : check_body(exchange, error);
    status = status ? status : check_queue(exchange, error);
    if (route && !route_takes(route, method)) {
        exchange->error_code = MHD_HTTP_METHOD_NOT_ALLOWED;
        exchange_fail(exchange);
        exchange->response.allow = route_takes(route, "HEAD") ? "GET, HEAD" : route->method;
    } else if (status == OPD_PERMISSION_DENIED && !exchange->token) {
        error_append(error, "; send it as \"Authorization: Bearer TOKEN\"");
        exchange->error_code = MHD_HTTP_UNAUTHORIZED;
        exchange_fail(exchange);
    } else if (status != OPD_OK) {
        exchange_fail(exchange);
    }
}

static void receive_bytes(struct http_exchange *exchange, const char *bytes, size_t size)
{
    size_t most = size_min(exchange->length, exchange->api->config->max_message_bytes);
    opd_error *error = &exchange->error;

    /* Only a POST has a use for its body, and health is open to anyone. */
    if (route_takes(exchange->target.route, "GET")) {
        return;
    }
    if (size > most - exchange->body.size) {
        opd_error_set(error, OPD_TOO_LARGE,
                      "the body has more than %zu bytes (--max-message-bytes)", most);
        exchange_fail(exchange);
    } else if (buffer_append(&exchange->body, exchange->api->memory, bytes, size, most,
                             exchange->length != SIZE_MAX && !exchange->awaits_key, error) ||
               authorize_by_form_start(exchange, size, error)) {
        exchange_fail(exchange);
    }
}

/* The body is expanded twice, first to count, so that one past the limit takes no memory. */
static opd_status expand(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *spare = &exchange->spare;

    return coding_expand(exchange->coding, exchange->body.data, exchange->body.size, spare->data,
                         spare->capacity, &spare->size, error);
}

static opd_status after_expanding(struct http_exchange *exchange, opd_error *error)
{
    buffer_free(&exchange->body);
    exchange->body = exchange->spare;
    exchange->spare = (struct body_buffer){0};
    return exchange->target.route->serve(exchange, error);
}

static opd_status after_counting(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *spare = &exchange->spare;
    opd_status status = buffer_new(spare, exchange->api->memory, FOR_REQUEST, spare->size, error);

    return status ? status : exchange_work(exchange, true, expand, after_expanding, error);
}

static opd_status receive_end(struct http_exchange *exchange, opd_error *error)
{
    if (authorize_by_form(exchange, error)) {
        return error->status;
    }
    buffer_trim(&exchange->body);
    if (exchange->coding == CODING_IDENTITY || exchange->body.size == 0) {
        return exchange->target.route->serve(exchange, error);
    }
    exchange->spare.capacity = exchange->api->config->max_message_bytes;
    return exchange_work(exchange, true, expand, after_counting, error);
}

static enum MHD_Result queue_response(const struct http_exchange *exchange)
{
    struct http_peer *peer = exchange->peer;

    peer_enter(peer, PEER_READING);
    return response_queue(&exchange->response, peer->connection,
                          peer->surplus || peer->left || peer->discards ||
                              api_phase(exchange->api) > PHASE_SERVING);
}

static enum MHD_Result begin(struct http_peer *peer, const char *method, const char *path,
                             void **context)
{
    struct http_exchange *exchange = peer ? calloc(1, sizeof *exchange) : NULL;

    if (!exchange) {
        return MHD_NO;
    }
    exchange->api = peer->http->base.api;
    exchange->peer = peer;
    peer->exchange = exchange;
    *context = exchange;
    receive_headers(exchange, method, path);

    if (exchange->state != EXCHANGE_ANSWERED) {
        return MHD_YES;
    }
    /* A response now costs the connection. That pays if the client holds its body back, or could
     * take a long one elsewhere. */
    const char *expect = exchange_header(exchange, "Expect");
    bool is_long = exchange->length == SIZE_MAX
                       ? exchange_header(exchange, "Transfer-Encoding") != NULL
                       : exchange->length > LONG_BODY;

    peer->discards = exchange->error.status == OPD_OVERLOADED && is_long;
    if (peer->discards || (expect && strcasecmp(expect, "100-continue") == 0)) {
        return queue_response(exchange);
    }
    return MHD_YES;
}

/* Is called for the headers, for each piece of the body, for its end, and after each resumption. */
enum MHD_Result request_on_data(void *unused, struct MHD_Connection *connection, const char *path,
                                const char *method, const char *version, const char *bytes,
                                size_t *size, void **context)
{
    struct http_exchange *exchange = *context;

    (void)unused;
    (void)version;
    if (!exchange) {
        return begin(peer_of(connection), method, path, context);
    }
    if (*size > 0) {
        exchange->peer->progress += *size;
        exchange->peer->http->quiet_runs = 0;
        if (exchange->state == EXCHANGE_RECEIVING) {
            receive_bytes(exchange, bytes, *size);
        }
        *size = 0;
        return MHD_YES;
    }
    if (exchange->state != EXCHANGE_ANSWERED && api_phase(exchange->api) == PHASE_CLOSING) {
        return MHD_NO;
    }
    if (exchange->state == EXCHANGE_RECEIVING) {
        peer_enter(exchange->peer, PEER_WAITING);
        exchange_run(exchange, receive_end);
    }
    if (exchange->state == EXCHANGE_ANSWERED) {
        return queue_response(exchange);
    }
    peer_suspend(exchange->peer);
    return MHD_YES;
}

void request_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                          enum MHD_RequestTerminationCode why)
{
    struct http_exchange *exchange = *context;

    (void)unused;
    (void)connection;
    if (!exchange) {
        return;
    }
    if (why == MHD_REQUEST_TERMINATED_COMPLETED_OK) {
        peer_enter(exchange->peer, PEER_IDLE);
    }
    *context = NULL;
    exchange_release(exchange);
}
