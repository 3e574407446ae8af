#include "client/opctl/io/load_generator.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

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
struct request_slot {
    struct run *run;
    opd_client *client;
    double due_us;
    struct request_slot *next; /* among those that are spare */
};

struct run {
    const struct load_pattern *pattern;
    const opd_request *request;
    struct cli *clis; /* one for each connection */
    int epoll;
    struct request_slot *spare;
    size_t pending;
    double start_us;
    double end_us;  /* of sending */
    double last_us; /* of the last send or success */
    struct load_results results;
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

static void record_batch(struct load_results *results, const opd_reply *reply)
{
    int64_t batch = opd_item_int(reply_info(reply, "batch"), 0);

    if (batch >= 0 && batch <= LARGEST_BATCH) {
        results->batches[batch]++;
        results->batch_limit =
            (size_t)batch < results->batch_limit ? results->batch_limit : (size_t)batch + 1;
    }
}

static bool has_more(const struct run *run, double now)
{
    return run->results.sent < run->pattern->requests && now < run->end_us && !run->fatal.status;
}

static opd_callback on_end;

static void launch(struct run *run, opd_client *client, double due_us)
{
    struct request_slot *slot = run->spare;

    run->spare = slot->next;
    *slot = (struct request_slot){run, client, due_us, NULL};
    if (opd_client_submit(client, run->request, on_end, slot, NULL, &run->fatal) == OPD_OK) {
        run->pending++;
        run->results.sent++;
        run->last_us = fmax(run->last_us, due_us);
    }
}

static void on_end(void *context, opd_reply *reply, const opd_error *error)
{
    struct request_slot *slot = context;
    struct run *run = slot->run;
    double now = now_us();
    opd_status status = reply ? OPD_OK : error->status;
    struct outcome *outcome =
        &run->results.outcomes[status <= OPD_INTERNAL ? status : OPD_INTERNAL];

    record(outcome, now - slot->due_us);
    if (reply) {
        record_batch(&run->results, reply);
        run->last_us = now;
        opd_reply_free(reply);
    } else if (status == OPD_UNAVAILABLE && !opd_client_is_connected(slot->client)) {
        run->fatal = run->fatal.status ? run->fatal : *error;
    } else if (!outcome->message) {
        outcome->message = arena_text("%s", error->message);
    }
    run->pending--;
    slot->next = run->spare;
    run->spare = slot;
    if (run->pattern->concurrency > 0 && has_more(run, now)) {
        launch(run, slot->client, now);
    }
}

static opd_client *next_client(const struct run *run)
{
    return run->clis[run->results.sent % run->pattern->connections].client;
}

/* When an open loop's next request should leave, or infinity if none can. */
static double next_due_us(const struct run *run, double now)
{
    if (run->pattern->rate == 0 || !run->spare || !has_more(run, now - GRACE_US)) {
        return INFINITY;
    }
    double due = run->start_us + (double)run->results.sent * 1e6 / run->pattern->rate;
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

static void connect_all(struct run *run, const struct cli *cli)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
    run->clis = arena_array(run->pattern->connections, sizeof *run->clis);
    run->epoll = epoll_create1(EPOLL_CLOEXEC);
    for (size_t i = 0; i < run->pattern->connections; i++) {
        struct cli *own = &run->clis[i];

        *own = (struct cli){.options = cli->options};
        json_decref(daemon_ask(own, opd_request_new("health")));
        opd_client_set_retries(own->client, 0);
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = own->client};
        if (run->epoll < 0 ||
            epoll_ctl(run->epoll, EPOLL_CTL_ADD, opd_client_fd(own->client), &event) != 0) {
            fail(OPD_UNAVAILABLE, "cannot watch %zu connections: %s", i + 1, strerror(errno));
        }
    }
}

static struct request_slot *make_slots(const struct load_pattern *pattern)
{
    size_t fitting = MOST_PENDING_BYTES / (pattern->request_bytes + 1) + 1;
    size_t open = fitting < MOST_PENDING ? fitting : MOST_PENDING;
    size_t count = pattern->concurrency > 0 ? pattern->concurrency : open;
    struct request_slot *slots = arena_array(count, sizeof *slots);

    for (size_t i = 0; i + 1 < count; i++) {
        slots[i].next = &slots[i + 1];
    }
    return slots;
}

struct load_results load_generator_run(const struct load_pattern *pattern, struct cli *cli,
                                       const opd_request *request)
{
    struct run run = {.pattern = pattern, .request = request, .spare = make_slots(pattern)};

    run.results.batches = arena_array(LARGEST_BATCH + 1, sizeof *run.results.batches);
    connect_all(&run, cli);
    /* A late wake-up would count as the daemon's latency, and so would fresh pages for each frame.
     */
    (void)mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_FRAME);
    (void)mallopt(M_TRIM_THRESHOLD, MOST_PENDING_BYTES);
    (void)prctl(PR_SET_TIMERSLACK, 1UL, 0UL, 0UL, 0UL);
    run.start_us = now_us();
    run.end_us = run.start_us + pattern->seconds * 1e6;
    while (run.pending < pattern->concurrency && has_more(&run, run.start_us)) {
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
    for (size_t i = 0; i < pattern->connections; i++) {
        opd_client_free(run.clis[i].client);
    }
    (void)close(run.epoll);
    if (run.fatal.status) {
        load_results_fini(&run.results);
        fail(run.fatal.status, "after %s: %s", count_text((int64_t)run.results.sent, "request"),
             run.fatal.message);
    }

    /* Each request of an open loop stands for the interval that follows it. */
    double scheduled = pattern->rate > 0 ? (double)run.results.sent / pattern->rate : 0;
    double planned = pattern->rate > 0 ? floor(pattern->rate * pattern->seconds) : 0;
    run.results.seconds = fmax((run.last_us - run.start_us) / 1e6, scheduled);
    run.results.unsent =
        (size_t)fmax(fmin(planned, (double)pattern->requests) - (double)run.results.sent, 0);
    return run.results;
}

void load_results_fini(struct load_results *results)
{
    for (size_t i = 0; i < COUNT_OF(results->outcomes); i++) {
        free(results->outcomes[i].latencies_us);
    }
}
