#include "daemon/server/frontends/grpc/stream.h"

#include <endian.h>
#include <stdlib.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/grpc/services.h"
#include "daemon/server/frontends/oip/fields.h"
#include "proto/util/text.h"

#define CONTENT_TYPE "application/grpc"

enum {
    HEADER_OVERHEAD = 32, /* that HTTP/2 counts for each */
    /* Of a connection that owes a token. They take no memory from the budget, and may last. */
    MOST_ANONYMOUS_STREAMS = 32,
};

struct grpc_stream {
    struct grpc_session *session;
    LIST_ENTRY(grpc_stream) link;
    TAILQ_ENTRY(grpc_stream) changed_link;
    int32_t id;
    bool changed;
    bool awaited;

    struct grpc_headers headers;
    uv_timer_t *deadline;
    size_t header_bytes;
    bool is_post;
    bool has_grpc_type;
    bool has_headers;

    char prefix[MESSAGE_PREFIX];
    size_t prefix_size;
    struct grpc_exchange *receiving; /* the last exchange, until its message is whole */
    size_t missing;                  /* bytes of that */
    size_t message_count;
    struct body_buffer backlog; /* what came while it was paused, which the window bounds; */
    size_t backlog_start;       /* and how much of that has been taken */
    struct grpc_exchange_list exchanges; /* in the order of their requests */

    size_t next_part; /* of the first exchange's response */
    bool request_ended;
    bool responding; /* its headers are submitted */
    bool ending;     /* it takes no more requests, and its status follows the last answer */
    bool finished;   /* that status is submitted */
    enum grpc_code code;
    char *message;
};

static struct api *api_of(const struct grpc_stream *stream)
{
    return stream->session->client.api;
}

static void touch(void *context)
{
    struct grpc_stream *stream = context;

    if (!stream->changed) {
        stream->changed = true;
        TAILQ_INSERT_TAIL(&stream->session->changed, stream, changed_link);
        stream->session->wake(stream->session);
    }
}

static void release(struct grpc_stream *stream, struct grpc_exchange *exchange, opd_status reason)
{
    stream->receiving = exchange == stream->receiving ? NULL : stream->receiving;
    TAILQ_REMOVE(&stream->exchanges, exchange, link);
    grpc_exchange_release(exchange, reason);
}

/* The first status counts. `text` may be NULL. */
static void end_after_answers(struct grpc_stream *stream, enum grpc_code code, const char *text)
{
    struct grpc_exchange *last = TAILQ_LAST(&stream->exchanges, grpc_exchange_list);

    if (!stream->ending) {
        stream->ending = true;
        stream->code = code;
        stream->message = text ? status_message(text) : NULL;
        buffer_free(&stream->backlog);
        stream->backlog_start = 0;
        if (last && last->state == GRPC_RECEIVING) {
            release(stream, last, OPD_CANCELLED);
        }
        stream->receiving = NULL;
        touch(stream);
    }
}

/* Gives up its exchanges, except for an answer that is partly sent. */
static void end_now(struct grpc_stream *stream, const opd_error *error)
{
    struct grpc_exchange *first = TAILQ_FIRST(&stream->exchanges);
    bool has_begun = first && first->state == GRPC_ANSWERED && message_is_begun(&first->response);
    opd_error kept = *error; /* it may lie in an exchange */

    FOR_EACH_IN_TAILQ (exchange, &stream->exchanges, link) {
        if (exchange != first || !has_begun) {
            release(stream, exchange, kept.status);
        }
    }
    if (stream->ending && stream->code == CODE_OK) {
        stream->ending = false;
    }
    end_after_answers(stream, status_code(kept.status), kept.message);
    touch(stream);
}

static void end_as(struct grpc_stream *stream, opd_status status, const char *text)
{
    opd_error error;

    opd_error_set(&error, status, "%s", text);
    end_now(stream, &error);
}

struct grpc_stream *stream_new(struct grpc_session *session, int32_t id)
{
    struct grpc_stream *stream = calloc(1, sizeof *stream);

    if (stream) {
        stream->session = session;
        stream->id = id;
        TAILQ_INIT(&stream->exchanges);
        LIST_INSERT_HEAD(&session->streams, stream, link);
        session->stream_count++;
        touch(stream);
    }
    return stream;
}

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

/* A client that keeps the deadline itself resets the stream just before the daemon's has passed. */
static opd_status reason_for_leaving(const struct grpc_stream *stream)
{
    int64_t deadline_ns = stream->headers.deadline_ns;

    return deadline_ns > 0 && clock_ns() > deadline_ns - 10LL * NS_PER_MS ? OPD_DEADLINE_EXCEEDED
                                                                          : OPD_CANCELLED;
}

void stream_free(struct grpc_stream *stream)
{
    struct grpc_session *session = stream->session;

    FOR_EACH_IN_TAILQ (exchange, &stream->exchanges, link) {
        release(stream, exchange, reason_for_leaving(stream));
    }
    if (stream->changed) {
        TAILQ_REMOVE(&session->changed, stream, changed_link);
    }
    if (stream->deadline) {
        uv_close((uv_handle_t *)stream->deadline, free_handle);
    }
    session->awaited -= stream->awaited;
    session->stream_count--;
    LIST_REMOVE(stream, link);
    buffer_free(&stream->backlog);
    free(stream->headers.token);
    free(stream->message);
    free(stream);
}

/* Headers */

static void on_deadline(uv_timer_t *timer)
{
    end_as(timer->data, OPD_DEADLINE_EXCEEDED, "the call's deadline has passed");
}

static opd_status start_deadline(struct grpc_stream *stream, const char *text, opd_error *error)
{
    int64_t timeout_ns = 0;

    if (timeout_read(text, &timeout_ns, error) != OPD_OK) {
        return error->status;
    }
    stream->deadline = malloc(sizeof *stream->deadline);
    if (!stream->deadline) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    stream->headers.deadline_ns = clock_ns() + timeout_ns;
    uv_update_time(api_of(stream)->loop);
    (void)uv_timer_init(api_of(stream)->loop, stream->deadline);
    stream->deadline->data = stream;
    (void)uv_timer_start(stream->deadline, on_deadline, (uint64_t)(timeout_ns / NS_PER_MS) + 1, 0);
    return OPD_OK;
}

static opd_status read_header(struct grpc_stream *stream, const char *name, const char *value,
                              opd_error *error)
{
    struct grpc_headers *headers = &stream->headers;

    if (strcmp(name, ":path") == 0) {
        return grpc_method_find(value, &headers->method, error);
    }
    if (strcmp(name, "grpc-encoding") == 0) {
        return coding_of_body(name, value, &headers->coding, error);
    }
    if (strcmp(name, "grpc-timeout") == 0 && !stream->deadline) {
        return start_deadline(stream, value, error);
    }
    if (strcmp(name, "authorization") == 0 && !headers->token) {
        return bearer_token_read(value, &headers->token, error);
    }
    stream->is_post |= strcmp(name, ":method") == 0 && strcmp(value, "POST") == 0;
    stream->has_grpc_type |=
        strcmp(name, "content-type") == 0 &&
        (strcmp(value, CONTENT_TYPE) == 0 || strcmp(value, CONTENT_TYPE "+proto") == 0);
    return OPD_OK;
}

bool stream_on_header(struct grpc_stream *stream, const char *name, const char *value)
{
    opd_error error;

    stream->header_bytes += strlen(name) + strlen(value) + HEADER_OVERHEAD;
    if (!stream->has_headers && read_header(stream, name, value, &error) != OPD_OK) {
        stream->headers.coding = CODING_IDENTITY;
        end_now(stream, &error);
    }
    return stream->header_bytes <= LONGEST_HEADERS;
}

static bool is_grpc(const struct grpc_stream *stream)
{
    return stream->is_post && stream->has_grpc_type;
}

/* A token that is missing or unknown is one fault, and one that may not do this is another. */
static void check_caller(struct grpc_stream *stream)
{
    const struct grpc_headers *headers = &stream->headers;
    struct rpc_caller *caller = &stream->session->client.caller;
    struct api *api = api_of(stream);
    opd_error error;

    if (headers->method->right == RIGHT_NONE) {
        if (api->access->needs_token && !caller->authorized &&
            stream->session->stream_count > MOST_ANONYMOUS_STREAMS) {
            end_as(stream, OPD_OVERLOADED,
                   "this connection has too many calls open for one that has shown no token");
        }
        return;
    }
    if (access_check(api->access, headers->method->right, headers->token, caller->admin, &error) ==
        OPD_OK) {
        caller->authorized = true;
        return;
    }
    opd_error unknown;
    bool is_known =
        access_check(api->access, RIGHT_USE, headers->token, caller->admin, &unknown) == OPD_OK;
    if (!headers->token) {
        error_append(&error, "; send it as the metadata \"authorization: Bearer TOKEN\"");
    }
    if (!headers->method->request) {
        api_count_refusal(api, &error);
    }
    end_after_answers(stream, is_known ? CODE_PERMISSION_DENIED : CODE_UNAUTHENTICATED,
                      error.message);
}

void stream_on_headers_end(struct grpc_stream *stream)
{
    if (stream->has_headers) {
        return;
    }
    stream->has_headers = true;
    if (!is_grpc(stream) || !stream->headers.method) {
        end_as(stream, OPD_INVALID_ARGUMENT, "expected a POST whose content-type is " CONTENT_TYPE);
    }
    if (!stream->ending) {
        check_caller(stream);
    }
    touch(stream);
}

/* Requests */

static bool is_streaming(const struct grpc_stream *stream)
{
    return stream->headers.method->kind == GRPC_STREAMING;
}

static bool is_stopping(const struct grpc_stream *stream)
{
    return api_phase(api_of(stream)) >= PHASE_DRAINING;
}

static void end_for_stopping(struct grpc_stream *stream)
{
    end_after_answers(stream, CODE_UNAVAILABLE, "the daemon is stopping");
}

static size_t announced_size(const struct grpc_stream *stream)
{
    uint32_t size;

    memcpy(&size, stream->prefix + 1, sizeof size);
    return be32toh(size);
}

/* Rather than have its next request refused, a stream waits for one of its answers to be sent. It
 * does so while there is still room for its backlog. */
static bool is_paused(const struct grpc_stream *stream)
{
    const struct grpc_client *client = &stream->session->client;

    return stream->prefix_size == MESSAGE_PREFIX && !TAILQ_EMPTY(&stream->exchanges) &&
           is_streaming(stream) &&
           (client->exchange_count > client->api->config->max_in_flight / 2 ||
            2 * (announced_size(stream) + stream->session->window) > grpc_client_room(client));
}

static void begin_message(struct grpc_stream *stream)
{
    stream->prefix_size = 0;
    stream->missing = announced_size(stream);
    if ((unsigned char)stream->prefix[0] > 1) {
        end_as(stream, OPD_INVALID_ARGUMENT, "a message's first byte is neither 0 nor 1");
        return;
    }
    if (stream->message_count++ > 0 && !is_streaming(stream)) {
        end_as(stream, OPD_INVALID_ARGUMENT, "this method takes one message, but got a second");
        return;
    }
    if (is_streaming(stream) && is_stopping(stream) && !stream->request_ended) {
        end_for_stopping(stream);
        return;
    }
    stream->receiving = grpc_exchange_new(&stream->session->client, &stream->headers,
                                          stream->prefix[0], stream->missing, touch, stream);
    if (!stream->receiving) {
        end_as(stream, OPD_OVERLOADED, "out of memory");
        return;
    }
    TAILQ_INSERT_TAIL(&stream->exchanges, stream->receiving, link);
}

/* Returns how many bytes it has taken, which is all of them unless it is paused. */
static size_t take_bytes(struct grpc_stream *stream, const char *bytes, size_t size)
{
    size_t taken = 0;

    while (!stream->ending && !is_paused(stream)) {
        if (stream->prefix_size == MESSAGE_PREFIX) {
            begin_message(stream);
        } else if (stream->receiving && stream->missing == 0) {
            if (is_streaming(stream)) {
                grpc_exchange_start(stream->receiving);
            }
            stream->receiving = NULL;
            stream->session->progress += CONFIG_LEAST_PROGRESS;
        } else if (taken == size) {
            break;
        } else if (stream->missing > 0) {
            size_t step = size_min(stream->missing, size - taken);

            if (stream->receiving) { /* else its refusal has been sent */
                grpc_exchange_receive(stream->receiving, bytes + taken, step);
            }
            stream->missing -= step;
            taken += step;
        } else {
            stream->prefix[stream->prefix_size++] = bytes[taken++];
        }
    }
    taken = stream->ending ? size : taken;
    stream->session->progress += taken;
    (void)nghttp2_session_consume_stream(stream->session->http2, stream->id, taken);
    return taken;
}

static void keep_bytes(struct grpc_stream *stream, const char *bytes, size_t size)
{
    struct body_buffer *backlog = &stream->backlog;
    opd_error error;

    if (!backlog->data &&
        grpc_client_buffer(&stream->session->client, backlog, stream->session->window, &error)) {
        end_after_answers(stream, status_code(error.status), error.message);
        return;
    }
    if (size > backlog->capacity - backlog->size) {
        backlog->size -= stream->backlog_start;
        memmove(backlog->data, backlog->data + stream->backlog_start, backlog->size);
        stream->backlog_start = 0;
    }
    if (size > backlog->capacity - backlog->size) {
        end_as(stream, OPD_INVALID_ARGUMENT, "the client sent more than its window allows");
        return;
    }
    memcpy(backlog->data + backlog->size, bytes, size);
    backlog->size += size;
}

void stream_on_data(struct grpc_stream *stream, const char *bytes, size_t size)
{
    size_t taken = stream->backlog.data ? 0 : take_bytes(stream, bytes, size);

    if (taken < size) {
        keep_bytes(stream, bytes + taken, size - taken);
    }
    touch(stream);
}

void stream_on_request_end(struct grpc_stream *stream)
{
    stream->request_ended = true;
    touch(stream);
}

size_t stream_space(const struct grpc_stream *stream, char **space)
{
    const struct grpc_exchange *exchange = stream->receiving;

    if (!exchange || !exchange->body.block || stream->backlog.data) {
        return 0;
    }
    *space = exchange->body.data + exchange->body.size;
    return exchange->body.capacity - exchange->body.size;
}

/* The backlog is out of the stream meanwhile, since ending that would free it. */
static void take_backlog(struct grpc_stream *stream)
{
    struct body_buffer backlog = stream->backlog;
    size_t start = stream->backlog_start;

    stream->backlog = (struct body_buffer){0};
    stream->backlog_start = 0;
    start += take_bytes(stream, backlog.data ? backlog.data + start : "", backlog.size - start);
    if (start < backlog.size) {
        stream->backlog = backlog;
        stream->backlog_start = start;
    } else {
        buffer_free(&backlog);
    }
}

static bool is_inside_message(const struct grpc_stream *stream)
{
    return stream->prefix_size > 0 || stream->missing > 0;
}

static void update_request(struct grpc_stream *stream)
{
    struct grpc_exchange *first;

    take_backlog(stream);
    if (stream->ending || is_paused(stream)) {
        return;
    }
    enum grpc_method_kind kind = stream->headers.method->kind;

    if (!stream->request_ended) {
        if (is_stopping(stream) && kind == GRPC_STREAMING && !is_inside_message(stream)) {
            end_for_stopping(stream);
        }
    } else if (is_inside_message(stream) ||
               (kind != GRPC_STREAMING && stream->message_count == 0)) {
        end_after_answers(stream, CODE_INVALID_ARGUMENT,
                          "the request ends before its message does");
    } else if (kind == GRPC_STREAMING) {
        end_after_answers(stream, CODE_OK, NULL);
    } else if ((first = TAILQ_FIRST(&stream->exchanges))) {
        grpc_exchange_start(first);
        if (kind == GRPC_UNARY) {
            end_after_answers(stream, CODE_OK, NULL);
        } else if (is_stopping(stream)) {
            if (first->state == GRPC_UNCHANGED) {
                grpc_exchange_repeat(first);
            }
            end_for_stopping(stream);
        }
    }
}

/* Responses */

static nghttp2_nv header(const char *name, const char *value)
{
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), 0};
}

static size_t list_headers(const struct grpc_stream *stream, nghttp2_nv *list)
{
    size_t count = 0;

    /* Any other client would take 200 for a success. */
    list[count++] = header(":status", is_grpc(stream) ? "200" : "415");
    list[count++] = header("content-type", CONTENT_TYPE);
    list[count++] = header("grpc-accept-encoding", "identity,gzip,deflate");
    if (stream->headers.coding != CODING_IDENTITY) {
        list[count++] = header("grpc-encoding", coding_name(stream->headers.coding));
    }
    return count;
}

/* As trailers, or with the headers if nothing has been sent. */
static int submit_status(struct grpc_stream *stream)
{
    nghttp2_session *http2 = stream->session->http2;
    nghttp2_nv list[6];
    size_t count = stream->responding ? 0 : list_headers(stream, list);
    char code[12];

    (void)snprintf(code, sizeof code, "%d", (int)stream->code);
    list[count++] = header("grpc-status", code);
    if (stream->message) {
        list[count++] = header("grpc-message", stream->message);
    }
    stream->finished = true;
    return stream->responding ? nghttp2_submit_trailer(http2, stream->id, list, count)
                              : nghttp2_submit_response(http2, stream->id, list, count, NULL);
}

/* The exchange whose response is next to go, if it has one. */
static struct grpc_exchange *next_response(const struct grpc_stream *stream)
{
    struct grpc_exchange *first = TAILQ_FIRST(&stream->exchanges);

    return first && first->state == GRPC_ANSWERED && first->response.parts ? first : NULL;
}

static bool has_only_status_left(const struct grpc_stream *stream)
{
    return stream->ending && TAILQ_EMPTY(&stream->exchanges);
}

static ssize_t read_responses(nghttp2_session *http2, int32_t id, uint8_t *to, size_t capacity,
                              uint32_t *flags, nghttp2_data_source *source, void *unused)
{
    struct grpc_stream *stream = source->ptr;
    struct grpc_exchange *exchange;
    size_t size = 0;

    (void)http2;
    (void)id;
    (void)unused;
    while (size < capacity && (exchange = next_response(stream))) {
        size += message_take(&exchange->response, &stream->next_part, (char *)to + size,
                             capacity - size);
        if (stream->next_part < exchange->response.count) {
            break;
        }
        stream->next_part = 0;
        stream->session->progress += CONFIG_LEAST_PROGRESS;
        if (stream->headers.method->kind == GRPC_WATCHING && !stream->ending) {
            stream->session->watched = true;
            grpc_exchange_repeat(exchange);
        } else {
            release(stream, exchange, OPD_OK);
        }
        touch(stream);
    }
    stream->session->progress += size;
    if (has_only_status_left(stream)) {
        *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
        return submit_status(stream) == 0 ? (ssize_t)size : NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    }
    return size > 0 ? (ssize_t)size : NGHTTP2_ERR_DEFERRED;
}

static void update_response(struct grpc_stream *stream)
{
    nghttp2_session *http2 = stream->session->http2;
    struct grpc_exchange *first = TAILQ_FIRST(&stream->exchanges);
    nghttp2_nv list[4];
    int result = 0;

    if (first && first->state == GRPC_ANSWERED && !first->response.parts) {
        end_now(stream, &first->error);
    } else if (first && first->state == GRPC_UNCHANGED && stream->ending) {
        release(stream, first, OPD_OK);
    }
    if (stream->finished || (!next_response(stream) && !has_only_status_left(stream))) {
        return;
    }
    if (stream->responding) {
        (void)nghttp2_session_resume_data(http2, stream->id); /* fails unless it was deferred */
    } else if (has_only_status_left(stream)) {
        result = submit_status(stream);
    } else {
        stream->responding = true;
        result = nghttp2_submit_response(http2, stream->id, list, list_headers(stream, list),
                                         &(nghttp2_data_provider){{.ptr = stream}, read_responses});
    }
    if (result != 0) {
        (void)nghttp2_submit_rst_stream(http2, 0, stream->id, NGHTTP2_INTERNAL_ERROR);
    }
}

/* Between its messages, a stream may be silent for as long as it likes. */
static bool waits_for_client(const struct grpc_stream *stream)
{
    if (!stream->has_headers || next_response(stream) || has_only_status_left(stream)) {
        return true;
    }
    return !stream->ending && !stream->request_ended &&
           (!is_streaming(stream) || (is_inside_message(stream) && !is_paused(stream)));
}

void streams_update(struct grpc_session *session)
{
    struct grpc_stream *stream;

    while ((stream = TAILQ_FIRST(&session->changed))) {
        if (stream->has_headers) {
            update_request(stream);
            update_response(stream);
        }
        TAILQ_REMOVE(&session->changed, stream, changed_link);
        stream->changed = false;
        session->awaited -= stream->awaited;
        stream->awaited = waits_for_client(stream);
        session->awaited += stream->awaited;
    }
}

void streams_free(struct grpc_session *session)
{
    FOR_EACH_IN_LIST (stream, &session->streams, link) {
        stream_free(stream);
    }
}

void streams_touch(struct grpc_session *session)
{
    FOR_EACH_IN_LIST (stream, &session->streams, link) {
        touch(stream);
    }
}

bool streams_repeat_watches(struct grpc_session *session, bool is_warm)
{
    bool found = false;

    FOR_EACH_IN_LIST (stream, &session->streams, link) {
        struct grpc_exchange *first = TAILQ_FIRST(&stream->exchanges);

        if (first && first->state == GRPC_UNCHANGED) {
            found = true;
            if (first->saw_warm != is_warm) {
                grpc_exchange_repeat(first);
            }
        }
    }
    return found;
}
