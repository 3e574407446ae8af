#include "daemon/server/frontends/zmq/session.h"

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/api/methods.h"
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/oip/native_call.h"
#include "daemon/server/frontends/zmq/frigate.h"
#include "proto/util/text.h"

enum {
    MOST_SESSIONS = 256,
    /* Frigate's 30 s may have begun before the daemon did. */
    LONGEST_ANSWER_MS = 5000,
    REVIEW_MS = 20,
    WARNING_PERIOD_MS = 60000,
};

struct frigate_session {
    struct rpc_caller caller; /* first, so that a reply finds the session */
    struct frigate_sessions *sessions;
    struct router_client client;
    struct frigate_header named;  /* its last request for a model */
    struct frigate_header header; /* of its last request */
    bool waits;                   /* for the model to load */
    uint64_t asked_ms;
    struct body_buffer frame; /* while that waits */
    TAILQ_ENTRY(frigate_session) link;
};

static void warn(struct frigate_sessions *sessions, const opd_error *error)
{
    uint64_t now_ms = uv_now(sessions->api->loop);

    if (now_ms - sessions->warnings_since_ms >= WARNING_PERIOD_MS) {
        sessions->warnings_since_ms = now_ms;
        sessions->warning_count = 0;
    }
    for (size_t i = 0; i < sessions->warning_count; i++) {
        if (strcmp(sessions->warnings[i].message, error->message) == 0) {
            return;
        }
    }
    if (sessions->warning_count < COUNT_OF(sessions->warnings)) {
        sessions->warnings[sessions->warning_count++] = *error;
        log_warning("Frigate: %s", error->message);
    }
}

static void send_status(struct frigate_sessions *sessions, const struct router_client *client,
                        const char *key, bool value, bool loaded)
{
    char text[64];
    int size = snprintf(text, sizeof text, "{\"%s\":%s,\"model_loaded\":%s}", key,
                        value ? "true" : "false", loaded ? "true" : "false");

    router_reply(sessions->router, client, text, (size_t)size);
}

/* The protocol has no errors, so only the log tells the cause. */
static void refuse(struct frigate_sessions *sessions, const struct router_client *client,
                   enum frigate_kind kind, opd_error *error)
{
    static const struct frigate_rows nothing;

    if (kind == FRIGATE_FRAME) {
        (void)error_prefix(error, "a frame got no detections: ");
    }
    warn(sessions, error);
    if (kind == FRIGATE_FRAME) {
        router_reply(sessions->router, client, &nothing, sizeof nothing);
    } else {
        send_status(sessions, client,
                    kind == FRIGATE_MODEL_DATA ? "model_saved" : "model_available", false, false);
    }
}

static void append_where_to_put(const struct config *config, const char *model, opd_error *error)
{
    if (config->models) {
        error_append(error, "; put the file at %s/%s.onnx, and restart Frigate", config->models,
                     model);
    } else {
        error_append(error, "; put %s.onnx in a folder, and give that to --models", model);
    }
}

static void on_reply(struct rpc_caller *caller, const struct reply_address *address,
                     struct rpc_reply reply)
{
    struct frigate_session *session = (struct frigate_session *)caller;
    msgpack_unpacked unpacked;
    struct frigate_rows rows;
    opd_error error;

    (void)address;
    if (native_read_reply(&reply, &unpacked, &error) == OPD_OK) {
        frigate_read_reply(&session->header, &unpacked.data, &rows);
        router_reply(session->sessions->router, &session->client, &rows, sizeof rows);
    } else {
        (void)error_prefix(&error, "model \"%s\": ", session->named.model);
        if (error.status == OPD_INVALID_ARGUMENT) {
            error_append(&error, "; check model_type, input_dtype, width and height in Frigate");
        }
        refuse(session->sessions, &session->client, FRIGATE_FRAME, &error);
    }
    msgpack_unpacked_destroy(&unpacked);
    reply_release(&reply);
}

/* While the message is empty, this only finds its size. */
static void translate(const struct frigate_session *session, const struct served_model *model,
                      struct byte_span frame, struct body_buffer *message)
{
    struct pack pack;

    pack_init_fixed(&pack, message->data, message->capacity);
    native_begin_request(&pack, "detect", NULL, model->name, 0);
    frigate_pack_request(&session->header, frame, &model->interface, &pack);
    message->size = pack.size;
}

static opd_status submit(struct frigate_session *session, struct byte_span frame, opd_error *error)
{
    struct api *api = session->sessions->api;
    struct served_model *model = NULL;
    struct body_buffer message = {0};
    struct rpc_call *call = NULL;

    if (models_find(api->models, session->named.model, 0, &model, error)) {
        return error->status;
    }
    translate(session, model, frame, &message);
    if (native_message_new(&message, api->memory, error) == OPD_OK) {
        translate(session, model, frame, &message);
        call = call_adopt(&session->caller, message.block, message.data, message.size, error);
    }
    if (!call) {
        buffer_free(&message);
        return error->status;
    }
    api_submit(api, call, &(struct reply_address){0});
    return OPD_OK;
}

static bool is_loading(const struct frigate_session *session)
{
    const struct models *models = session->sessions->api->models;
    bool loading = false;

    FOR_EACH_VERSION (model, models_get(models, session->named.model, 0)) {
        loading |= model_newest(model)->state == MODEL_LOADING;
    }
    return loading && !models_serve(models, session->named.model);
}

static bool may_recover(const struct served_model *model)
{
    return model->has_served || model->read_again || model->placement.retry_ns != 0;
}

static void answer_about_model(struct frigate_session *session)
{
    struct frigate_sessions *sessions = session->sessions;
    const struct api *api = sessions->api;
    const char *name = session->named.model;
    const struct served_model *listed = models_get(api->models, name, 0);
    opd_error error;
    bool loaded =
        models_find(api->models, name, 0, &(struct served_model *){0}, &error) == OPD_OK ||
        (listed && (is_loading(session) || may_recover(listed)));

    if (!listed) {
        opd_error_set(&error, OPD_NOT_FOUND, "there is no model \"%s\"", name);
        append_where_to_put(api->config, name, &error);
    }
    if (!loaded) {
        warn(sessions, &error);
    }
    send_status(sessions, &session->client, "model_available", listed != NULL, loaded);
}

static void answer(struct frigate_session *session, struct byte_span frame)
{
    opd_error error;

    if (session->header.kind == FRIGATE_MODEL_REQUEST) {
        answer_about_model(session);
    } else if (submit(session, frame, &error)) {
        api_count_refusal(session->sessions->api, &error);
        refuse(session->sessions, &session->client, FRIGATE_FRAME, &error);
    }
}

static void stop_waiting(struct frigate_session *session)
{
    session->waits = false;
    buffer_free(&session->frame);
}

static void on_review(uv_timer_t *timer)
{
    struct frigate_sessions *sessions = timer->data;
    bool any_waits = false;

    FOR_EACH_IN_TAILQ (session, &sessions->all, link) {
        size_t longest_ms = session->header.kind == FRIGATE_MODEL_REQUEST
                                ? LONGEST_ANSWER_MS
                                : sessions->api->config->stall_timeout_ms;

        if (session->waits &&
            (!is_loading(session) || uv_now(timer->loop) - session->asked_ms >= longest_ms)) {
            answer(session, (struct byte_span){session->frame.data, session->frame.size});
            stop_waiting(session);
        }
        any_waits |= session->waits;
    }
    if (!any_waits) {
        (void)uv_timer_stop(timer);
    }
}

static opd_status wait_for_model(struct frigate_session *session, struct byte_span frame,
                                 opd_error *error)
{
    struct frigate_sessions *sessions = session->sessions;

    if (session->header.kind == FRIGATE_FRAME &&
        buffer_append(&session->frame, sessions->api->memory, frame.data, frame.size, frame.size,
                      true, error)) {
        return error->status;
    }
    session->waits = true;
    session->asked_ms = uv_now(sessions->api->loop);
    if (!uv_is_active((uv_handle_t *)&sessions->review)) {
        (void)uv_timer_start(&sessions->review, on_review, REVIEW_MS, REVIEW_MS);
    }
    return OPD_OK;
}

static void session_free(struct frigate_session *session)
{
    caller_leave(&session->caller);
    stop_waiting(session);
    TAILQ_REMOVE(&session->sessions->all, session, link);
    session->sessions->count--;
    free(session);
}

static struct frigate_session *session_new(struct frigate_sessions *sessions)
{
    struct frigate_session *session = calloc(1, sizeof *session);

    if (!session) {
        return NULL;
    }
    if (sessions->count == MOST_SESSIONS) {
        session_free(TAILQ_FIRST(&sessions->all));
    }
    caller_init(&session->caller, sessions->api->scheduler, on_reply);
    session->caller.needs_no_token = true;
    session->sessions = sessions;
    TAILQ_INSERT_TAIL(&sessions->all, session, link);
    sessions->count++;
    return session;
}

/* A new request replaces the one under way, whose reply would be taken for its own. */
static struct frigate_session *session_resume(struct frigate_sessions *sessions,
                                              const struct router_client *client)
{
    FOR_EACH_IN_TAILQ (session, &sessions->all, link) {
        if (session->client.identity_size == client->identity_size &&
            memcmp(session->client.identity, client->identity, client->identity_size) == 0) {
            caller_leave(&session->caller);
            stop_waiting(session);
            TAILQ_REMOVE(&sessions->all, session, link);
            TAILQ_INSERT_TAIL(&sessions->all, session, link);
            return session;
        }
    }
    return NULL;
}

static opd_status serve(struct frigate_sessions *sessions, const struct router_request *request,
                        struct frigate_header *header, opd_error *error)
{
    struct frigate_session *session = session_resume(sessions, &request->client);

    if (frigate_read_header(request->header, request->payload.size, header, error)) {
        return error->status;
    }
    if (header->kind == FRIGATE_MODEL_DATA) {
        opd_error_set(error, OPD_UNSUPPORTED, "opd takes no uploaded models");
        append_where_to_put(sessions->api->config, header->model, error);
        return error->status;
    }
    if (header->kind == FRIGATE_FRAME && !session) {
        opd_error_set(error, OPD_UNAVAILABLE,
                      "a frame gets no answer until its connection has named a model");
        warn(sessions, error);
        return OPD_OK;
    }
    session = session ? session : session_new(sessions);
    if (!session) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    session->client = request->client;
    session->header = *header;
    if (header->kind == FRIGATE_MODEL_REQUEST) {
        session->named = *header;
    }
    if (is_loading(session)) {
        return wait_for_model(session, request->payload, error);
    }
    answer(session, request->payload);
    return OPD_OK;
}

static void on_request(void *sessions, const struct router_request *request)
{
    struct frigate_header header;
    opd_error error;

    if (serve(sessions, request, &header, &error)) {
        refuse(sessions, &request->client, header.kind, &error);
    }
}

/* Frames that Frigate has given up on would otherwise make its next ones late too. */
static void on_disconnect(void *context, int descriptor)
{
    FOR_EACH_IN_TAILQ (session, &((struct frigate_sessions *)context)->all, link) {
        if (session->client.descriptor == descriptor) {
            session_free(session);
        }
    }
}

void sessions_init(struct frigate_sessions *sessions, struct api *api, struct router_socket *router)
{
    sessions->api = api;
    sessions->router = router;
    TAILQ_INIT(&sessions->all);
    (void)uv_timer_init(api->loop, &sessions->review);
    sessions->review.data = sessions;
    router->on_request = on_request;
    router->on_disconnect = on_disconnect;
    router->context = sessions;
}

void sessions_close(struct frigate_sessions *sessions)
{
    if (!sessions->api) {
        return;
    }
    FOR_EACH_IN_TAILQ (session, &sessions->all, link) {
        if (session->waits && session->header.kind == FRIGATE_MODEL_REQUEST) {
            answer_about_model(session);
        }
        session_free(session);
    }
    uv_close((uv_handle_t *)&sessions->review, NULL);
}
