#include "client/opctl/traffic.h"

#include "client/opctl/report.h"
#include "client/opctl/scratch.h"
#include "client/opctl/timing.h"

#include <errno.h>
#include <malloc.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    /* An open loop falls behind rather than hold more requests than this. */
    MOST_PENDING = 1 << 16,
    MOST_PENDING_BYTES = 1 << 30,
    BURST = 16,                    /* requests that are sent before replies are looked at again */
    LARGEST_KEPT_FRAME = 32 << 20, /* the most that glibc allows */
    GRACE_US = 100000,             /* for sending what was due before the end */
    EVENTS = 64,
    LARGEST_BATCH = 1 << 16,
};

/* One request that is under way. */
struct flight {
    struct run *run;
    opd_client *client;
    double due_us;
    struct flight *next; /* among those that are spare */
};

struct run {
    const struct traffic *traffic;
    const opd_request *request;
    struct session *sessions; /* one for each connection */
    int epoll;
    struct flight *spare;
    size_t pending;
    double start_us;
    double end_us;  /* of sending */
    double last_us; /* of the last send or success */
    struct tally tally;
    opd_error fatal;
};

static void record(struct outcome *outcome, double latency_us)
{
    if (outcome->count == outcome->capacity) {
        outcome->capacity = 2 * outcome->capacity + 1024;
        outcome->latencies_us =
            must_have(reallocarray(outcome->latencies_us, outcome->capacity, sizeof(double)));
    }
    outcome->latencies_us[outcome->count++] = latency_us;
}

static void record_batch(struct tally *tally, const opd_reply *reply)
{
    const opd_item *info = opd_item_find(opd_reply_root(reply), "info");
    int64_t batch = opd_item_int(opd_item_find(info, "batch"), 0);

    if (batch >= 0 && batch <= LARGEST_BATCH) {
        tally->batches[batch]++;
        tally->batch_limit =
            (size_t)batch < tally->batch_limit ? tally->batch_limit : (size_t)batch + 1;
    }
}

static bool has_more(const struct run *run, double now)
{
    return run->tally.sent < run->traffic->requests && now < run->end_us && !run->fatal.status;
}

static opd_callback on_end;

static void launch(struct run *run, opd_client *client, double due_us)
{
    struct flight *flight = run->spare;

    run->spare = flight->next;
    *flight = (struct flight){run, client, due_us, NULL};
    if (opd_client_submit(client, run->request, on_end, flight, NULL, &run->fatal) == OPD_OK) {
        run->pending++;
        run->tally.sent++;
        run->last_us = fmax(run->last_us, due_us);
    }
}

static void on_end(void *context, opd_reply *reply, const opd_error *error)
{
    struct flight *flight = context;
    struct run *run = flight->run;
    double now = now_us();
    opd_status status = reply ? OPD_OK : error->status;
    struct outcome *outcome = &run->tally.outcomes[status <= OPD_INTERNAL ? status : OPD_INTERNAL];

    record(outcome, now - flight->due_us);
    if (reply) {
        record_batch(&run->tally, reply);
        run->last_us = now;
        opd_reply_free(reply);
    } else if (status == OPD_UNAVAILABLE && !opd_client_is_connected(flight->client)) {
        run->fatal = run->fatal.status ? run->fatal : *error;
    } else if (!outcome->message) {
        outcome->message = scratch_text("%s", error->message);
    }
    run->pending--;
    flight->next = run->spare;
    run->spare = flight;
    if (run->traffic->concurrency > 0 && has_more(run, now)) {
        launch(run, flight->client, now);
    }
}

static opd_client *next_client(const struct run *run)
{
    return run->sessions[run->tally.sent % run->traffic->connections].client;
}

/* When an open loop's next request should leave, or infinity if none can. */
static double next_due_us(const struct run *run, double now)
{
    if (run->traffic->rate == 0 || !run->spare || !has_more(run, now - GRACE_US)) {
        return INFINITY;
    }
    double due = run->start_us + (double)run->tally.sent * 1e6 / run->traffic->rate;
    return due < run->end_us ? due : INFINITY;
}

static void send_due(struct run *run)
{
    for (int i = 0; i < BURST; i++) {
        double now = now_us();
        double due = next_due_us(run, now);

        if (due > now) {
            return;
        }
        launch(run, next_client(run), due);
    }
}

static void receive_until(struct run *run, double until_us)
{
    struct epoll_event events[EVENTS];
    double wait_us = until_us - now_us();

    /* epoll_wait() counts whole milliseconds. */
    if (isfinite(wait_us) && wait_us > 0) {
        struct timespec wait = {(time_t)(wait_us / 1e6), (long)(fmod(wait_us, 1e6) * 1e3)};

        (void)ppoll(&(struct pollfd){.fd = run->epoll, .events = POLLIN}, 1, &wait, NULL);
    }
    int count = epoll_wait(run->epoll, events, EVENTS, isfinite(wait_us) ? 0 : -1);
    if (count < 0 && errno != EINTR) {
        fail(OPD_UNAVAILABLE, "cannot wait for replies: %s", strerror(errno));
    }
    for (int i = 0; i < count; i++) {
        (void)opd_client_dispatch(events[i].data.ptr, 0);
    }
}

static void connect_all(struct run *run, const struct session *session)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
    run->sessions = scratch_array(run->traffic->connections, sizeof *run->sessions);
    run->epoll = epoll_create1(EPOLL_CLOEXEC);
    for (size_t i = 0; i < run->traffic->connections; i++) {
        struct session *own = &run->sessions[i];

        *own = (struct session){.options = session->options};
        json_decref(session_ask(own, opd_request_new("health")));
        opd_client_set_retries(own->client, 0);
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = own->client};
        if (run->epoll < 0 ||
            epoll_ctl(run->epoll, EPOLL_CTL_ADD, opd_client_fd(own->client), &event) != 0) {
            fail(OPD_UNAVAILABLE, "cannot watch %zu connections: %s", i + 1, strerror(errno));
        }
    }
}

static struct flight *make_flights(const struct traffic *traffic)
{
    size_t fitting = MOST_PENDING_BYTES / (traffic->request_bytes + 1) + 1;
    size_t open = fitting < MOST_PENDING ? fitting : MOST_PENDING;
    size_t count = traffic->concurrency > 0 ? traffic->concurrency : open;
    struct flight *flights = scratch_array(count, sizeof *flights);

    for (size_t i = 0; i + 1 < count; i++) {
        flights[i].next = &flights[i + 1];
    }
    return flights;
}

struct tally traffic_run(const struct traffic *traffic, struct session *session,
                         const opd_request *request)
{
    struct run run = {.traffic = traffic, .request = request, .spare = make_flights(traffic)};

    run.tally.batches = scratch_array(LARGEST_BATCH + 1, sizeof *run.tally.batches);
    connect_all(&run, session);
    /* A late wake-up would count as the daemon's latency, and so would fresh pages for each frame.
     */
    (void)mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_FRAME);
    (void)mallopt(M_TRIM_THRESHOLD, MOST_PENDING_BYTES);
    (void)prctl(PR_SET_TIMERSLACK, 1UL, 0UL, 0UL, 0UL);
    run.start_us = now_us();
    run.end_us = run.start_us + traffic->seconds * 1e6;
    while (run.pending < traffic->concurrency && has_more(&run, run.start_us)) {
        launch(&run, next_client(&run), now_us());
    }
    for (;;) {
        send_due(&run);
        double due = next_due_us(&run, now_us());
        if (run.fatal.status || (run.pending == 0 && isinf(due))) {
            break;
        }
        receive_until(&run, due);
    }
    for (size_t i = 0; i < traffic->connections; i++) {
        session_fini(&run.sessions[i]);
    }
    (void)close(run.epoll);
    if (run.fatal.status) {
        tally_fini(&run.tally);
        fail(run.fatal.status, "after %s: %s", count_text((int64_t)run.tally.sent, "request"),
             run.fatal.message);
    }

    /* Each request of an open loop stands for the interval that follows it. */
    double scheduled = traffic->rate > 0 ? (double)run.tally.sent / traffic->rate : 0;
    double planned = traffic->rate > 0 ? floor(traffic->rate * traffic->seconds) : 0;
    run.tally.seconds = fmax((run.last_us - run.start_us) / 1e6, scheduled);
    run.tally.unsent =
        (size_t)fmax(fmin(planned, (double)traffic->requests) - (double)run.tally.sent, 0);
    return run.tally;
}

void tally_fini(struct tally *tally)
{
    for (size_t i = 0; i < COUNT_OF(tally->outcomes); i++) {
        free(tally->outcomes[i].latencies_us);
    }
}
