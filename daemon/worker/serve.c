/* nng's threads receive each message and queue it, or hand it at once to the job that it is about.
 * Each message that is being answered has a thread, so a job pauses simply by waiting. The main
 * thread waits on the parent socket.
 */
#include "daemon/worker/serve.h"

#include <errno.h>
#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/link/parent_socket.h"
#include "daemon/worker/idle_trim.h"
#include "daemon/worker/job_message.h"
#include "daemon/worker/jobs/handlers.h"

enum {
    /* A larger arena is given back after its job, since other workers may need the memory. */
    KEPT_ARENA_BYTES = 512 << 20,
    KEPT_ARENA_SHARE = 8, /* of the memory limit */
    EXIT_GRACE_SECONDS = 1,
    PAUSE_GRACE_MS = 1, /* for a job to reach a checkpoint, before others run beside it */
    MOST_THREADS = 2 * LINK_MAX_JOBS, /* of an inbox */
};

/* One message from opd. */
struct received {
    struct worker_service *service;
    nng_msg *bytes;
    struct link_message message;
    int64_t id;
    bool is_job;
    bool started;
    bool passable; /* it is to pause but has yet to, and holds up no other job */
    int64_t paused_since_ns;
    struct job_message job;
    struct received *reserved; /* for a job that waits for it */
    TAILQ_ENTRY(received) entry;
};

/* Messages stay in it while they are being answered. */
struct inbox {
    struct worker_service *service;
    TAILQ_HEAD(, received) messages;
    pthread_cond_t changed;
    pthread_t threads[MOST_THREADS];
    size_t thread_count;
    size_t busy;
};

struct worker_service {
    struct worker_process *worker;
    struct shared_ranges shared;
    struct idle_trim idle_trim;
    nng_socket socket;
    nng_aio *receiving;
    nng_aio *pause_timer;

    pthread_mutex_t lock; /* guards the rest */
    struct inbox loads;
    struct inbox jobs;       /* and all other messages */
    pthread_cond_t job_news; /* for a job that is paused or waits for `reserved` */
    bool times_pause;
    bool closing;
};

/* opd would wait for ever; a worker that ends is something that it knows how to handle. */
static _Noreturn void give_up(const char *what, const char *why)
{
    log_error("%s: %s", what, why);
    _exit(1);
}

static void received_free(struct received *received)
{
    if (received) {
        job_message_fini(&received->job);
        message_fini(&received->message);
        nng_msg_free(received->bytes);
        free(received);
    }
}

/* Finishes the pack, and waits while opd is behind with reading. */
static void send_message(const struct worker_service *service, struct pack *pack)
{
    int problem = pack->failed ? NNG_ENOMEM : nng_send(service->socket, pack->data, pack->size, 0);

    if (problem && problem != NNG_ECLOSED) {
        give_up("cannot answer opd", nng_strerror(problem));
    }
    pack_fini(pack);
}

/* Sharing the cores. All of these need the lock. */

static struct run_control *control_of(struct received *received)
{
    return &received->job.job.control;
}

static size_t count_running_jobs(struct worker_service *service)
{
    size_t count = 0;

    for (struct received *each = TAILQ_FIRST(&service->jobs.messages); each;
         each = TAILQ_NEXT(each, entry)) {
        count += each->is_job && each->started && !each->passable && !control_of(each)->paused;
    }
    return count;
}

/* A job has all threads while no other job runs, and a load while nothing else does. */
static void share_cores(struct worker_service *service)
{
    size_t running = count_running_jobs(service);

    for (struct received *each = TAILQ_FIRST(&service->jobs.messages); each;
         each = TAILQ_NEXT(each, entry)) {
        control_of(each)->single_thread = running > 1;
    }
    for (struct received *each = TAILQ_FIRST(&service->loads.messages); each;
         each = TAILQ_NEXT(each, entry)) {
        control_of(each)->single_thread = running + service->loads.busy > 1;
    }
}

/* The first message that may start now, or NULL. A device takes one of each inbox at a time. */
static struct received *find_startable(struct inbox *inbox)
{
    struct worker_service *service = inbox->service;
    bool occupied = count_running_jobs(service) > 0;

    if (inbox->busy > 0 && service->worker->registry.device) {
        return NULL;
    }
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it misses that TAILQ_REMOVE moves the head */
    for (struct received *each = TAILQ_FIRST(&inbox->messages); each;
         each = TAILQ_NEXT(each, entry)) {
        if (!each->started && each->job.incomplete == 0 &&
            !(each->is_job && occupied && !each->job.beside)) {
            return each;
        }
    }
    return NULL;
}

static void *answer_all(void *argument);

/* Sees to it that a thread takes the next message. */
static void offer_work(struct inbox *inbox)
{
    if (!find_startable(inbox) || inbox->service->closing) {
        return;
    }
    if (inbox->thread_count > inbox->busy || inbox->thread_count == MOST_THREADS) {
        (void)pthread_cond_signal(&inbox->changed);
        return;
    }
    int cause = pthread_create(&inbox->threads[inbox->thread_count++], NULL, answer_all, inbox);
    if (cause != 0) {
        give_up("cannot start a thread", strerror(cause));
    }
}

static void resume(struct received *job)
{
    struct run_control *control = control_of(job);

    control->paused_ns += control->paused ? clock_ns() - job->paused_since_ns : 0;
    control->paused = false;
    control->pause = false;
    job->passable = false;
    share_cores(job->service);
}

static void start_pause_timer(struct worker_service *service)
{
    if (!service->times_pause) {
        service->times_pause = true;
        nng_sleep_aio(PAUSE_GRACE_MS, service->pause_timer);
    }
}

/* It is sent under the lock, so that it precedes the job's answer, and therefore cannot wait. */
static bool tell_passable(const struct received *job)
{
    struct pack pack;

    message_begin(&pack, "passable", job->id);
    pack_end(&pack);
    bool sent =
        !pack.failed && !nng_send(job->service->socket, pack.data, pack.size, NNG_FLAG_NONBLOCK);
    pack_fini(&pack);
    return sent;
}

/* On one of nng's threads, and it takes the lock itself. A job finds no checkpoint while it plans,
 * packs or is inside a library, so others run beside it until it does. */
static void on_pause_timer(void *argument)
{
    struct worker_service *service = argument;

    if (nng_aio_result(service->pause_timer) != 0) {
        return;
    }
    (void)pthread_mutex_lock(&service->lock);
    service->times_pause = false;
    for (struct received *each = TAILQ_FIRST(&service->jobs.messages); each;
         each = TAILQ_NEXT(each, entry)) {
        const struct run_control *control = control_of(each);

        if (control->pause && !control->paused && !each->passable) {
            each->passable = !control->in_short_step && tell_passable(each);
            if (!each->passable) {
                start_pause_timer(service);
            }
        }
    }
    share_cores(service);
    offer_work(&service->jobs);
    (void)pthread_mutex_unlock(&service->lock);
}

/* Answering. */

static void send_notice(const struct received *job, const char *type)
{
    struct pack pack;

    message_begin(&pack, type, job->id);
    pack_end(&pack);
    send_message(job->service, &pack);
}

/* The first of the job's threads to come here tells opd. */
static void wait_in_pause(struct run_control *control, bool at_checkpoint)
{
    struct received *job = control->context;
    struct worker_service *service = job->service;

    (void)pthread_mutex_lock(&service->lock);
    if (at_checkpoint && control->pause && !control->paused) {
        control->paused = true;
        job->paused_since_ns = clock_ns();
        share_cores(service);
        offer_work(&service->jobs);
        (void)pthread_mutex_unlock(&service->lock);
        send_notice(job, "paused");
        (void)pthread_mutex_lock(&service->lock);
    }
    while (control->paused && !control->cancel) {
        (void)pthread_cond_wait(&service->job_news, &service->lock);
    }
    (void)pthread_mutex_unlock(&service->lock);
}

static void tell_progress(struct worker_job *job)
{
    send_notice(job->context, "progress");
}

static opd_status reserve(struct worker_job *job, struct job_item *item, size_t size,
                          opd_error *error)
{
    struct received *received = job->context;
    struct worker_service *service = received->service;
    size_t index = (size_t)(item - job->items);
    struct pack pack;

    message_begin(&pack, "reserve", received->id);
    pack_int(&pack, "item", (int64_t)index);
    pack_int(&pack, "size", (int64_t)size_min(size, INT64_MAX));
    pack_end(&pack);
    send_message(service, &pack);

    (void)pthread_mutex_lock(&service->lock);
    while (!received->reserved) {
        (void)pthread_cond_wait(&service->job_news, &service->lock);
    }
    struct received *reserved = received->reserved;
    received->reserved = NULL;
    (void)pthread_mutex_unlock(&service->lock);

    opd_status status = job_message_take_space(&received->job, index, &reserved->message, error);
    received_free(reserved);
    if (!status && item->reply_capacity < size) {
        give_up("cannot finish a job", "opd reserved less space than the reply needs");
    }
    return status;
}

static void send_inline_replies(const struct received *received)
{
    const struct job_message *job = &received->job;
    struct pack pack;

    for (size_t i = 0; i < job->job.item_count; i++) {
        struct bytes rest = {(const uint8_t *)job->inlined[i].reply, job->job.items[i].reply_size};

        while (rest.data && rest.size > 0) {
            message_write_data(&pack, received->id, i, &rest);
            send_message(received->service, &pack);
        }
    }
}

static opd_status run_job(struct received *received, struct pack *answer, opd_error *error)
{
    struct worker_job *job = &received->job.job;
    int64_t model = message_count(&received->message, "model");

    if (received->job.failure.status) {
        *error = received->job.failure;
        return error->status;
    }
    job->context = received;
    job->progress = tell_progress;
    job->reserve = reserve;
    if (worker_run_job(received->service->worker, model, job, error)) {
        return error->status;
    }
    send_inline_replies(received);
    job_message_pack_results(&received->job, answer);
    return OPD_OK;
}

/* Leaves the answer's map open. */
static void write_answer(struct received *received, struct pack *answer)
{
    opd_error error;

    message_begin(answer, NULL, received->id);
    opd_status status = received->is_job ? run_job(received, answer, &error)
                                         : handlers_answer(received->service->worker,
                                                           &received->message, answer, &error);
    if (!status && (answer->failed || answer->size > LINK_MAX_MESSAGE / 2)) {
        status = OPD_FAIL(&error, OPD_TOO_LARGE, "the worker's answer passes the limit of %d bytes",
                          LINK_MAX_MESSAGE / 2);
    }
    if (status) {
        pack_fini(answer);
        message_begin(answer, NULL, received->id);
        message_put_failure(answer, &error);
    }
}

/* Every queued message ends here, with exactly one answer. */
static void answer_message(struct inbox *inbox, struct received *received)
{
    struct worker_service *service = inbox->service;
    struct engine *engine = &service->worker->engine;
    struct pack answer;

    control_of(received)->wait = wait_in_pause;
    control_of(received)->context = received;
    thread_pool_enter(&service->worker->host, control_of(received));
    write_answer(received, &answer);
    thread_pool_leave();
    bool lost = engine->device_state.lost;
    if (lost) {
        pack_bool(&answer, "lost", true);
    }
    pack_end(&answer);
    (void)pthread_mutex_lock(&service->lock);
    TAILQ_REMOVE(&inbox->messages, received, entry);
    inbox->busy--;
    share_cores(service);
    (void)pthread_mutex_unlock(&service->lock);
    send_message(service, &answer);
    if (lost) {
        /* nng takes a message only when it has written the one before. */
        (void)nng_send(service->socket, "", 0, 0);
        _exit(LINK_EXIT_DEVICE_LOST);
    }
    received_free(received->reserved);
    received_free(received);
    idle_trim_postpone(&service->idle_trim);
    if (inbox == &service->jobs) {
        engine_trim(engine, size_min(KEPT_ARENA_BYTES, engine->memory_limit / KEPT_ARENA_SHARE));
    }
}

/* NULL once the service closes. */
static struct received *await_message(struct inbox *inbox)
{
    struct worker_service *service = inbox->service;
    struct received *received = NULL;

    (void)pthread_mutex_lock(&service->lock);
    while (!service->closing && !(received = find_startable(inbox))) {
        (void)pthread_cond_wait(&inbox->changed, &service->lock);
    }
    if (received) {
        received->started = true;
        inbox->busy++;
        share_cores(service);
        offer_work(inbox);
    }
    (void)pthread_mutex_unlock(&service->lock);
    return received;
}

static void *answer_all(void *argument)
{
    struct inbox *inbox = argument;

    for (struct received *received; (received = await_message(inbox));) {
        answer_message(inbox, received);
    }
    return NULL;
}

/* Receiving. */

static struct received *find_job(const struct worker_service *service, int64_t id)
{
    struct received *job = TAILQ_FIRST(&service->jobs.messages);

    while (job && !(job->is_job && job->id == id)) {
        job = TAILQ_NEXT(job, entry);
    }
    return job;
}

/* Takes over a message about a job, and drops it if that has been answered. Returns whether the
 * job's threads have to look at it. */
static bool pass_to_job(struct worker_service *service, struct received *received)
{
    struct received *job = find_job(service, received->id);
    bool goes_on = false;
    opd_error error;

    if (job && message_is(&received->message, "data")) {
        if (job_message_take_data(&job->job, &received->message, &error)) {
            give_up("cannot take a job", error.message);
        }
    } else if (job && message_is(&received->message, "pause")) {
        control_of(job)->pause = !service->worker->registry.device;
        start_pause_timer(service);
    } else if (job && message_is(&received->message, "resume")) {
        resume(job);
        goes_on = true;
    } else if (job && message_is(&received->message, "cancel")) {
        worker_job_cancel(&job->job.job, message_count(&received->message, "item"));
        goes_on = true;
    } else if (job && !job->reserved) {
        job->reserved = received;
        return true;
    }
    received_free(received);
    return goes_on;
}

static void take_message(struct worker_service *service, nng_msg *bytes)
{
    struct received *received = calloc(1, sizeof *received);
    opd_error error;

    if (!received ||
        message_parse(&received->message, nng_msg_body(bytes), nng_msg_len(bytes), &error)) {
        give_up("cannot take a message", received ? error.message : strerror(ENOMEM));
    }
    const struct link_message *message = &received->message;
    struct inbox *inbox = message_is(message, "load") ? &service->loads : &service->jobs;
    bool wakes = false;

    received->service = service;
    received->bytes = bytes;
    received->id = message_count(message, "id");
    received->is_job = message_is(message, "job");
    if (received->is_job) {
        job_message_init(&received->job, message, &service->shared);
    }
    (void)pthread_mutex_lock(&service->lock);
    if (message_is(message, "data") || message_is(message, "reserved") ||
        message_is(message, "cancel") || message_is(message, "pause") ||
        message_is(message, "resume")) {
        wakes = pass_to_job(service, received);
    } else {
        TAILQ_INSERT_TAIL(&inbox->messages, received, entry);
    }
    offer_work(inbox);
    (void)pthread_mutex_unlock(&service->lock);
    if (wakes) {
        (void)pthread_cond_broadcast(&service->job_news);
    }
}

/* On one of nng's threads, which must not wait. */
static void on_received(void *argument)
{
    struct worker_service *service = argument;
    int problem = nng_aio_result(service->receiving);

    if (problem == NNG_ECLOSED || problem == NNG_ECANCELED) {
        return;
    }
    if (problem) {
        give_up("cannot receive", nng_strerror(problem));
    }
    nng_msg *bytes = nng_aio_get_msg(service->receiving);
    if (nng_msg_len(bytes) > 0) {
        take_message(service, bytes);
    } else {
        nng_msg_free(bytes);
    }
    nng_recv_aio(service->socket, service->receiving);
}

/* Starting and ending. */

static opd_status map_memory(struct shared_range *range, int descriptor, int protection,
                             opd_error *error)
{
    struct stat facts;
    void *data = MAP_FAILED;

    if (fstat(descriptor, &facts) == 0) {
        data = mmap(NULL, (size_t)facts.st_size, protection, MAP_SHARED, descriptor, 0);
    }
    if (data == MAP_FAILED) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "cannot map the memory that opd shares on descriptor %d: %s", descriptor,
                        strerror(errno));
    }
    *range = (struct shared_range){data, (size_t)facts.st_size};
    (void)madvise(data, range->size, MADV_DONTDUMP); /* other clients' data, and vast */
    (void)close(descriptor);
    return OPD_OK;
}

static opd_status open_socket(struct worker_service *service, const char *url, opd_error *error)
{
    int problem = nng_pair0_open(&service->socket);

    /* nng has no limit by default, and allocates whatever size a frame announces. */
    problem = problem ? problem
                      : nng_socket_set_size(service->socket, NNG_OPT_RECVMAXSZ, LINK_MAX_MESSAGE);
    problem = problem ? problem : nng_listen(service->socket, url, NULL, 0);
    problem = problem ? problem : nng_aio_alloc(&service->receiving, on_received, service);
    problem = problem ? problem : nng_aio_alloc(&service->pause_timer, on_pause_timer, service);
    if (problem) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", url,
                        nng_strerror(problem));
    }
    return OPD_OK;
}

static void inbox_init(struct inbox *inbox, struct worker_service *service)
{
    *inbox = (struct inbox){.service = service, .changed = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&inbox->messages);
}

static void inbox_stop(struct inbox *inbox)
{
    (void)pthread_cond_broadcast(&inbox->changed);
    for (size_t i = 0; i < inbox->thread_count; i++) {
        (void)pthread_join(inbox->threads[i], NULL);
    }
    for (struct received *received = TAILQ_FIRST(&inbox->messages), *next; received;
         received = next) {
        next = TAILQ_NEXT(received, entry);
        received_free(received);
    }
}

static void exit_at_once(int signal)
{
    (void)signal;
    _exit(0);
}

/* Nobody wants the answer to a job any more. A load or a plugin gets a moment to let go, and so
 * does nng, whose close can hang if opd died in mid-message. */
static void stop_service(struct worker_service *service)
{
    (void)signal(SIGALRM, exit_at_once);
    (void)alarm(EXIT_GRACE_SECONDS);
    (void)pthread_mutex_lock(&service->lock);
    if (!TAILQ_EMPTY(&service->jobs.messages)) {
        _exit(0);
    }
    service->closing = true;
    (void)pthread_mutex_unlock(&service->lock);
    nng_aio_stop(service->receiving);
    nng_aio_stop(service->pause_timer);
    (void)nng_close(service->socket);
    nng_aio_free(service->pause_timer);
    nng_aio_free(service->receiving);
    inbox_stop(&service->jobs);
    inbox_stop(&service->loads);
    idle_trim_stop(&service->idle_trim);
}

opd_status worker_serve(struct worker_process *worker, const struct serve_options *options,
                        opd_error *error)
{
    struct worker_service service = {
        .worker = worker, .lock = PTHREAD_MUTEX_INITIALIZER, .job_news = PTHREAD_COND_INITIALIZER};

    if (options->shared_memory &&
        (map_memory(&service.shared.requests, LINK_FD_REQUESTS, PROT_READ, error) ||
         map_memory(&service.shared.replies, LINK_FD_REPLIES, PROT_READ | PROT_WRITE, error))) {
        return error->status;
    }
    if (open_socket(&service, options->url, error) ||
        idle_trim_start(&service.idle_trim, &worker->engine, &service.shared, error)) {
        return error->status;
    }
    inbox_init(&service.loads, &service);
    inbox_init(&service.jobs, &service);
    nng_recv_aio(service.socket, service.receiving);
    if (!options->parent_socket) {
        for (;;) {
            (void)pause();
        }
    }
    if (parent_socket_tell(START_LISTENING, "")) {
        parent_socket_await_close();
    }
    stop_service(&service);
    handlers_unload_all(worker);
    return OPD_OK;
}
