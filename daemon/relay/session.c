/* The calling thread receives from opd, and never waits for anything else, since it also
 * notices silence. Two threads pass on what the child says on its two sockets, and a third runs the
 * intake. */
#include "daemon/relay/session.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/relay/intake.h"

#define MOST_MEMORY_BYTES ((int64_t)1 << 44)
#define LEAVE_NS ((int64_t)10 * NS_PER_SECOND)

enum {
    PLACE_ALIGNMENT = 64,
    TRIM_AFTER_NS = 1000000000,
    HANG_UP_NS = 1000000000,
    GREETING_TIMEOUT_MS = 5000,
    MOST_TIMEOUT_MS = 86400000,
};

struct session {
    struct trunk *trunk;
    struct child *child;
    int64_t start_timeout_ms;
    struct intake intake;
    struct mailbox job;  /* the one that the child has */
    atomic_bool running; /* the shared memory is in use */

    /* The receiver's. */
    struct letter *arriving; /* a job that waits for its requests */
    struct cargo cargo;
    int64_t busy_ns;     /* when a job was last seen in hand; 0 once trimmed */
    int64_t deadline_ns; /* of leaving, or 0 */
};

static bool send_answer(struct session *session, struct letter *frame)
{
    struct cargo cargo = {0};
    opd_error error;
    struct letter *job = letter_parse(frame, &error)
                             ? NULL
                             : mailbox_claim(&session->job, letter_count(frame, "id"));
    bool sent = job && !cargo_of_replies(&cargo, job, frame, session->child->replies, &error);

    letter_free(job);
    while (sent && cargo.left > 0) {
        sent = trunk_send(session->trunk, frame);
        frame = cargo_read(&cargo);
    }
    cargo_fini(&cargo);
    if (!sent) {
        letter_free(frame);
        return false;
    }
    session->running = false; /* before the last frame, which the next job may follow at once */
    return trunk_send(session->trunk, frame);
}

/* The end of the job socket is how the child's death is seen. */
static void *pass_job_answers(void *argument)
{
    struct session *session = argument;
    int64_t start_ns = clock_ns();
    struct pack ended;

    for (bool going = child_connect(session->child); going;) {
        struct letter *answer = child_receive_job(session->child);

        going = answer && send_answer(session, answer);
    }
    if (!session->trunk->cut) {
        message_begin(&ended, "ended");
        child_pack_end(session->child, &ended);
        child_blame_plugin(session->child, "it died");
        (void)trunk_send_pack(session->trunk, &ended);
    } else if (clock_ns() - start_ns >= session->start_timeout_ms * NS_PER_MS / 2) {
        child_blame_plugin(session->child, "it hung"); /* rather than that opd merely left */
    }
    return NULL;
}

static void *pass_other_answers(void *argument)
{
    struct session *session = argument;

    while (trunk_send(session->trunk, child_receive(session->child))) {
    }
    return NULL;
}

/* Packs a column of places from the start of the memory, so that each job uses the same pages. */
static void place(const msgpack_object_array *items, int offset_column, int size_column)
{
    size_t offset = 0;

    for (uint32_t i = 0; i < items->size; i++) {
        msgpack_object *numbers = items->ptr[i].via.array.ptr;

        numbers[offset_column].via.u64 = offset;
        offset = size_align(size_add(offset, numbers[size_column].via.u64), PLACE_ALIGNMENT);
    }
}

static opd_status begin_job(struct session *session, struct letter *job, opd_error *error)
{
    const msgpack_object_array *items = job_items(job);

    if (!items || atomic_exchange(&session->running, true)) {
        letter_free(job);
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a job is malformed or out of turn");
    }
    place(items, ITEM_REQUEST_OFFSET, ITEM_REQUEST_SIZE);
    place(items, ITEM_REPLY_OFFSET, ITEM_REPLY_CAPACITY);
    session->arriving = job;
    return cargo_of_requests(&session->cargo, job, session->child->requests, error);
}

/* The job is in its mailbox before the child can answer it, and so is no longer ours to read. */
static void start_job(struct session *session)
{
    struct letter *message = letter_repack(session->arriving);

    cargo_fini(&session->cargo);
    (void)mailbox_put(&session->job, session->arriving, false);
    session->arriving = NULL;
    session->busy_ns = clock_ns();
    child_send_job(session->child, message);
}

/* Takes over the letter. */
static opd_status take(struct session *session, struct letter *letter, opd_error *error)
{
    opd_status status = OPD_OK;

    if (letter->kind == FRAME_CARGO) {
        status = cargo_write(&session->cargo, letter, error);
        letter_free(letter);
    } else if (letter_is(letter, "job")) {
        status = begin_job(session, letter, error);
    } else if (letter->kind == FRAME_PARCEL || letter_is(letter, "offer") ||
               letter_is(letter, "load")) {
        if (!mailbox_put(&session->intake.letters, letter, false)) {
            status = OPD_FAIL(error, OPD_INVALID_ARGUMENT, "more of a model came than was wanted");
        }
    } else {
        child_send(session->child, letter);
    }
    if (!status && session->arriving && session->cargo.left == 0) {
        start_job(session);
    }
    return status;
}

static opd_status keep_house(struct session *session, bool leaving, opd_error *error)
{
    int64_t now_ns = clock_ns();

    if (session->running) {
        session->busy_ns = now_ns;
    } else if (session->busy_ns && now_ns - session->busy_ns > TRIM_AFTER_NS) {
        child_trim(session->child);
        session->busy_ns = 0;
    }
    if (!leaving) {
        return OPD_OK;
    }
    if (!session->deadline_ns) {
        struct pack notice;

        session->deadline_ns = now_ns + LEAVE_NS;
        message_begin(&notice, "leaving");
        pack_end(&notice);
        trunk_post(session->trunk, letter_from_pack(&notice));
    }
    return now_ns < session->deadline_ns
               ? OPD_OK
               : OPD_FAIL(error, OPD_UNAVAILABLE, "the job in hand took too long to finish");
}

static void receive_all(struct session *session, const atomic_bool *leaving, opd_error *error)
{
    struct letter *letter;

    while (!trunk_receive(session->trunk, &letter, error) &&
           !(letter && take(session, letter, error)) && !keep_house(session, *leaving, error)) {
    }
}

/* `error` tells why it ended. */
static void converse(struct session *session, const atomic_bool *leaving, opd_error *error)
{
    const struct {
        void *(*run)(void *);
        void *argument;
    } bodies[] = {
        {pass_job_answers, session},
        {pass_other_answers, session},
        {intake_run, &session->intake},
    };
    pthread_t threads[COUNT_OF(bodies)];
    size_t count = 0;

    mailbox_init(&session->job, 1);
    mailbox_init(&session->intake.letters, INTAKE_LETTERS);
    while (count < COUNT_OF(bodies) &&
           pthread_create(&threads[count], NULL, bodies[count].run, bodies[count].argument) == 0) {
        count++;
    }
    opd_error_set(error, OPD_UNAVAILABLE, "cannot start a thread");
    if (count == COUNT_OF(bodies)) {
        receive_all(session, leaving, error);
    }
    trunk_close(session->trunk);
    mailbox_close(&session->intake.letters);
    child_release(session->child, session->running);
    while (count > 0) {
        (void)pthread_join(threads[--count], NULL);
    }
    mailbox_fini(&session->job);
    mailbox_fini(&session->intake.letters);
    letter_free(session->arriving);
    cargo_fini(&session->cargo);
}

/* Hanging up first would drop what has not been sent yet. */
static void await_hang_up(struct trunk *trunk)
{
    int64_t deadline_ns = clock_ns() + HANG_UP_NS;
    struct letter *letter;
    opd_error error;

    while (clock_ns() < deadline_ns && !trunk_receive(trunk, &letter, &error)) {
        letter_free(letter);
    }
}

static opd_status read_terms(struct trunk *trunk, const struct letter *greeting,
                             struct child_terms *terms, opd_error *error)
{
    int64_t timeout_ms = letter_count(greeting, "timeout_ms");

    if (trunk_check_greeting(greeting, "opd", "this worker", error)) {
        return error->status;
    }
    *terms = (struct child_terms){.id = letter_count(greeting, "worker"),
                                  .memory_bytes = letter_count(greeting, "memory_bytes"),
                                  .max_request_bytes = letter_count(greeting, "max_request_bytes")};
    if (terms->id < 0 || terms->max_request_bytes < 0 || terms->memory_bytes <= 0 ||
        terms->memory_bytes > MOST_MEMORY_BYTES || timeout_ms <= 0 ||
        timeout_ms > MOST_TIMEOUT_MS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "opd's greeting is malformed");
    }
    trunk->timeout_ms = timeout_ms;
    return OPD_OK;
}

static opd_status welcome(struct session *session, opd_error *error)
{
    struct trunk *trunk = session->trunk;
    struct letter *greeting = NULL;
    struct child_terms terms = {0};
    struct pack pack;

    while (!greeting) {
        if (trunk_receive(trunk, &greeting, error)) {
            return error->status;
        }
    }
    opd_status status = read_terms(trunk, greeting, &terms, error);
    session->start_timeout_ms =
        (int64_t)size_min((size_t)letter_count(greeting, "start_timeout_ms"), MOST_TIMEOUT_MS);
    letter_free(greeting);
    trunk_begin_greeting(&pack);
    (void)trunk_send_pack(trunk, &pack);
    status = status ? status : child_start(session->child, &terms, error);
    if (status) {
        message_begin(&pack, "ended");
        message_put_failure(&pack, error);
        (void)trunk_send_pack(trunk, &pack);
        await_hang_up(trunk);
    }
    return status;
}

void session_run(nng_stream *stream, const char *peer, struct child *child,
                 const struct depot *depot, const atomic_bool *leaving)
{
    struct trunk trunk;
    struct session session = {.trunk = &trunk,
                              .child = child,
                              .intake = {.trunk = &trunk, .child = child, .depot = depot}};
    opd_error error;

    if (trunk_init(&trunk, stream, GREETING_TIMEOUT_MS, false, &error)) {
        log_error("%s", error.message);
        return;
    }
    if (welcome(&session, &error)) {
        log_warning("cannot serve the opd at %s: %s", peer, error.message);
        child_release(child, true);
    } else {
        log_info("serving the opd at %s with process %d", peer, child->pid);
        converse(&session, leaving, &error);
        log_info("parted from the opd at %s: %s", peer, error.message);
    }
    trunk_fini(&trunk);
    child_finish(child);
}
