#include "daemon/server/http/intake.h"

#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/calls/admission.h"
#include "daemon/server/server.h"
#include "proto/text.h"

#define BEARER "Bearer "

opd_status intake_size(const struct exchange *exchange, const char *name, size_t *size,
                       opd_error *error)
{
    const char *text = exchange_header(exchange, name);
    size_t digits = text ? strspn(text, "0123456789") : 0;

    *size = SIZE_MAX;
    if (!text) {
        return OPD_OK;
    }
    if (digits == 0 || text[digits + strspn(text + digits, " \t")] != '\0') {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is \"%.100s\"; expected a number of bytes",
                        name, text);
    }
    *size = size_min(strtoull(text, NULL, 10), SIZE_MAX - 1);
    return OPD_OK;
}

/* One that is too long to be the daemon's may be meant for a proxy, and counts as none. */
static opd_status read_token(struct exchange *exchange, opd_error *error)
{
    const char *header = exchange_header(exchange, "Authorization");

    if (!header || strncasecmp(header, BEARER, strlen(BEARER)) != 0) {
        return OPD_OK;
    }
    const char *token = header + strlen(BEARER);
    token += strspn(token, " ");
    size_t size = strlen(token);
    while (size > 0 && (token[size - 1] == ' ' || token[size - 1] == '\t')) {
        size--;
    }
    if (size == 0 || size > REQUEST_MAX_TEXT) {
        return OPD_OK;
    }
    exchange->token = strndup(token, size);
    return exchange->token ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

static opd_status check_caller(struct exchange *exchange, opd_error *error)
{
    const struct server *server = exchange->server;
    struct caller *caller = &exchange->peer->caller;
    enum right right = exchange->target.resource->right;
    opd_status status = read_token(exchange, error);

    if (status == OPD_OK && exchange->peer->surplus && right != RIGHT_NONE) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "the daemon is at its limit of %zu connections (--max-connections); retry "
                        "later",
                        server->config->max_connections);
    }
    status = status ? status
                    : access_check(&server->access, right, exchange->token, caller->admin, error);
    if (status == OPD_OK && right != RIGHT_NONE) {
        seat_keep(&caller->seat);
    }
    return status;
}

static opd_status check_body(struct exchange *exchange, opd_error *error)
{
    size_t limit = exchange->server->config->max_message_bytes;
    opd_status status = intake_size(exchange, "Content-Length", &exchange->length, error);

    if (exchange_header(exchange, "Transfer-Encoding")) {
        exchange->length = SIZE_MAX;
    }
    if (status == OPD_OK && exchange->length != SIZE_MAX && exchange->length > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the body has %zu bytes; the limit is %zu (--max-message-bytes)",
                        exchange->length, limit);
    }
    return status ? status
                  : coding_of_body(exchange_header(exchange, "Content-Encoding"), &exchange->coding,
                                   error);
}

/* A full queue is no reason to take in a big body. */
static opd_status check_queue(struct exchange *exchange, opd_error *error)
{
    const struct target *target = &exchange->target;
    const struct lane *full = NULL;

    if (target->resource->infers && exchange->length > LIGHT_TEXT) {
        full = admission_foresee(exchange->server, &exchange->peer->caller, target->model,
                                 target->version, error);
    }
    if (!full) {
        return OPD_OK;
    }
    count_answer(full->counters, error->status, 0);
    exchange->counted = true;
    return error->status;
}

void intake_headers(struct exchange *exchange, const char *method, const char *path)
{
    opd_error *error = &exchange->error;
    opd_status status = route_find(method, path, &exchange->target, error);
    const struct resource *resource = exchange->target.resource;

    status = status ? status : check_caller(exchange, error);
    status = status ? status : check_body(exchange, error);
    status = status ? status : check_queue(exchange, error);
    if (resource && !resource_takes(resource, method)) {
        exchange_fail_with(exchange, MHD_HTTP_METHOD_NOT_ALLOWED, error);
        exchange->answer.allow = resource_takes(resource, "HEAD") ? "GET, HEAD" : resource->method;
    } else if (status == OPD_PERMISSION_DENIED && !exchange->token) {
        error_append(error, "; send it as \"Authorization: Bearer TOKEN\"");
        exchange_fail_with(exchange, MHD_HTTP_UNAUTHORIZED, error);
    } else if (status != OPD_OK) {
        exchange_fail(exchange, error);
    }
}

void intake_bytes(struct exchange *exchange, const char *bytes, size_t size)
{
    size_t most = size_min(exchange->length, exchange->server->config->max_message_bytes);
    opd_error *error = &exchange->error;

    /* Only a POST has a use for its body, and health is open to anyone. */
    if (resource_takes(exchange->target.resource, "GET")) {
        return;
    }
    if (size > most - exchange->body.size) {
        opd_error_set(error, OPD_TOO_LARGE,
                      "the body has more than %zu bytes (--max-message-bytes)", most);
        exchange_fail(exchange, error);
    } else if (buffer_append(&exchange->body, exchange->server, bytes, size, most,
                             exchange->length != SIZE_MAX, error) != OPD_OK) {
        exchange_fail(exchange, error);
    }
}

/* The body is expanded twice, first to count, so that one past the limit takes no memory. */
static opd_status expand(struct exchange *exchange, opd_error *error)
{
    struct buffer *spare = &exchange->spare;

    return coding_expand(exchange->coding, exchange->body.data, exchange->body.size, spare->data,
                         spare->capacity, &spare->size, error);
}

static void after_expanding(struct exchange *exchange)
{
    buffer_free(&exchange->body);
    exchange->body = exchange->spare;
    exchange->spare = (struct buffer){0};
    exchange->target.resource->serve(exchange);
}

static void after_counting(struct exchange *exchange)
{
    struct buffer *spare = &exchange->spare;

    if (buffer_new(spare, exchange->server, FOR_REQUEST, spare->size, &exchange->error) == OPD_OK) {
        exchange_work(exchange, true, expand, after_expanding);
    } else {
        exchange_fail(exchange, &exchange->error);
    }
}

void intake_end(struct exchange *exchange)
{
    buffer_trim(&exchange->body);
    if (exchange->coding == CODING_IDENTITY || exchange->body.size == 0) {
        exchange->target.resource->serve(exchange);
    } else {
        exchange->spare.capacity = exchange->server->config->max_message_bytes;
        exchange_work(exchange, true, expand, after_counting);
    }
}
