/* The worker's end of the channel. The main thread receives from nng and a second from the job
 * socket, and each runs the jobs that it receives. A third loads models, and a fourth watches the
 * lifeline. */
#include <errno.h>
#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/worker/handlers.h"
#include "proto/channel.h"
#include "proto/unpack.h"

enum {
    KEPT_ARENA_BYTES = 512 << 20, /* a larger arena is given back after its job */
    EXIT_GRACE_SECONDS = 1,
};

/* One message from opd. */
struct errand {
    nng_msg *message;
    bool on_job_socket;
    msgpack_unpacked unpacked;
    struct errand *next;
};

struct channel {
    struct worker *worker;
    nng_socket socket;
    pthread_mutex_t turn; /* held by the receiver that is answering */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct errand *loads;
    bool closing;
};

static void free_errand(struct errand *errand)
{
    msgpack_unpacked_destroy(&errand->unpacked);
    nng_msg_free(errand->message);
    free(errand);
}

/* Returns why it failed, or NULL. It is no failure if opd has gone. */
static const char *send_answer(struct channel *channel, const struct errand *errand,
                               const struct pack *answer)
{
    if (answer->failed) {
        return strerror(ENOMEM);
    }
    if (errand->on_job_socket) {
        ssize_t sent =
            TEMP_FAILURE_RETRY(send(CHANNEL_FD_JOBS, answer->data, answer->size, MSG_NOSIGNAL));
        return sent >= 0 || errno == EPIPE ? NULL : strerror(errno);
    }
    int problem = nng_send(channel->socket, answer->data, answer->size, 0);
    return !problem || problem == NNG_ECLOSED ? NULL : nng_strerror(problem);
}

static void tell_progress(void *channel, int64_t job_id)
{
    struct pack notice;

    pack_init(&notice);
    pack_map(&notice, NULL);
    pack_string(&notice, "type", "progress");
    pack_int(&notice, "id", job_id);
    pack_end(&notice);
    if (!notice.failed) {
        (void)nng_send(((struct channel *)channel)->socket, notice.data, notice.size, 0);
    }
    pack_fini(&notice);
}

/* Every errand ends here, with exactly one answer. */
static void answer_errand(struct channel *channel, struct errand *errand)
{
    struct pack answer;

    handlers_answer(channel->worker, &errand->unpacked, &answer);
    const char *problem = send_answer(channel, errand, &answer);
    if (problem) {
        /* opd would wait for ever; a worker that ends is something that it knows how to handle. */
        log_error("cannot answer opd: %s", problem);
        _exit(1);
    }
    if (channel->worker->engine.offload.lost) {
        _exit(CHANNEL_EXIT_DEVICE_LOST);
    }
    pack_fini(&answer);
    free_errand(errand);
}

static void *load_models(void *argument)
{
    struct channel *channel = argument;

    for (;;) {
        (void)pthread_mutex_lock(&channel->lock);
        while (!channel->loads && !channel->closing) {
            (void)pthread_cond_wait(&channel->changed, &channel->lock);
        }
        struct errand *errand = channel->loads;
        bool closing = channel->closing;
        channel->loads = errand ? errand->next : NULL;
        (void)pthread_mutex_unlock(&channel->lock);
        if (!errand) {
            return NULL;
        }
        if (closing) {
            free_errand(errand);
        } else {
            answer_errand(channel, errand);
        }
    }
}

/* NULL tells the loader to finish. */
static void tell_loader(struct channel *channel, struct errand *errand)
{
    struct errand **end = &channel->loads;

    (void)pthread_mutex_lock(&channel->lock);
    while (*end) {
        end = &(*end)->next;
    }
    *end = errand;
    channel->closing = !errand;
    (void)pthread_cond_signal(&channel->changed);
    (void)pthread_mutex_unlock(&channel->lock);
}

/* Ends the main thread's wait, and then the process if a kernel or a load does not let go. */
static void *watch_lifeline(void *argument)
{
    nng_socket socket = {(uint32_t)(uintptr_t)argument};
    ssize_t got;
    char byte;

    do {
        got = read(CHANNEL_FD_LIFELINE, &byte, 1);
    } while (got > 0 || (got < 0 && errno == EINTR));
    (void)nng_close(socket);
    (void)sleep(EXIT_GRACE_SECONDS);
    _exit(0);
}

static void dispatch(struct channel *channel, struct errand *errand)
{
    if (unpack_equals(unpack_find(&errand->unpacked.data, "type"), "load")) {
        tell_loader(channel, errand);
        return;
    }
    (void)pthread_mutex_lock(&channel->turn);
    answer_errand(channel, errand);
    engine_trim(&channel->worker->engine, KEPT_ARENA_BYTES);
    (void)pthread_mutex_unlock(&channel->turn);
}

/* Takes over the message. */
static opd_status take(struct channel *channel, nng_msg *message, bool on_job_socket,
                       opd_error *error)
{
    struct errand *errand = calloc(1, sizeof *errand);

    if (!errand) {
        nng_msg_free(message);
        return FAIL_NO_MEMORY(error);
    }
    errand->message = message;
    errand->on_job_socket = on_job_socket;
    if (unpack_message(&errand->unpacked, nng_msg_body(message), nng_msg_len(message),
                       CHANNEL_MAX_ITEMS, error)) {
        free_errand(errand);
        return error->status;
    }
    dispatch(channel, errand);
    return OPD_OK;
}

static void *receive_jobs(void *channel)
{
    char packet[CHANNEL_MAX_PACKET];
    opd_error error;

    for (;;) {
        ssize_t size = TEMP_FAILURE_RETRY(recv(CHANNEL_FD_JOBS, packet, sizeof packet, 0));
        nng_msg *message;

        if (size <= 0) {
            return NULL;
        }
        opd_status status = nng_msg_alloc(&message, (size_t)size) ? FAIL_NO_MEMORY(&error) : OPD_OK;
        if (!status) {
            memcpy(nng_msg_body(message), packet, (size_t)size);
            status = take(channel, message, true, &error);
        }
        if (status) {
            log_error("cannot take a job: %s", error.message);
            _exit(1);
        }
    }
}

static opd_status receive_all(struct channel *channel, opd_error *error)
{
    for (;;) {
        nng_msg *message;
        int problem = nng_recvmsg(channel->socket, &message, 0);

        if (problem) {
            return problem == NNG_ECLOSED ? OPD_OK
                                          : OPD_FAIL(error, OPD_UNAVAILABLE, "cannot receive: %s",
                                                     nng_strerror(problem));
        }
        if (take(channel, message, false, error)) {
            return error->status;
        }
    }
}

static opd_status map_memory(struct memory *memory, int fd, int protection, opd_error *error)
{
    struct stat facts;
    void *data = MAP_FAILED;

    if (fstat(fd, &facts) == 0) {
        data = mmap(NULL, (size_t)facts.st_size, protection, MAP_SHARED, fd, 0);
    }
    if (data == MAP_FAILED) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "cannot map the memory that opd shares on descriptor %d: %s", fd,
                        strerror(errno));
    }
    *memory = (struct memory){data, (size_t)facts.st_size};
    (void)madvise(data, memory->size, MADV_DONTDUMP); /* other clients' data, and vast */
    (void)close(fd);
    return OPD_OK;
}

static opd_status open_socket(nng_socket *socket, const char *url, opd_error *error)
{
    pthread_t watcher;
    int problem = nng_pair0_open(socket);

    if (!problem) {
        problem = nng_socket_set_size(*socket, NNG_OPT_RECVMAXSZ, CHANNEL_MAX_MESSAGE);
    }
    if (!problem) {
        problem = nng_listen(*socket, url, NULL, 0);
    }
    if (problem) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", url,
                        nng_strerror(problem));
    }
    if (send(CHANNEL_FD_LIFELINE, "", 1, MSG_NOSIGNAL) != 1 ||
        pthread_create(&watcher, NULL, watch_lifeline, (void *)(uintptr_t)socket->id) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot hold the lifeline to opd");
    }
    (void)pthread_detach(watcher);
    return OPD_OK;
}

opd_status worker_serve(struct worker *worker, const char *url, opd_error *error)
{
    struct channel channel = {.worker = worker,
                              .turn = PTHREAD_MUTEX_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
    pthread_t loader;
    pthread_t runner;

    if (map_memory(&worker->requests, CHANNEL_FD_REQUESTS, PROT_READ, error) ||
        map_memory(&worker->replies, CHANNEL_FD_REPLIES, PROT_READ | PROT_WRITE, error) ||
        open_socket(&channel.socket, url, error)) {
        return error->status;
    }
    worker->tell_progress = tell_progress;
    worker->channel = &channel;
    if (pthread_create(&loader, NULL, load_models, &channel) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start the thread that loads models");
    }
    opd_status status = OPD_UNAVAILABLE;
    if (pthread_create(&runner, NULL, receive_jobs, &channel) == 0) {
        status = receive_all(&channel, error);
        (void)shutdown(CHANNEL_FD_JOBS, SHUT_RD);
        (void)pthread_join(runner, NULL);
    } else {
        opd_error_set(error, status, "cannot start the thread that runs jobs");
    }
    tell_loader(&channel, NULL);
    (void)pthread_join(loader, NULL);
    worker->channel = NULL;
    handlers_unload_all(worker);
    return status;
}
