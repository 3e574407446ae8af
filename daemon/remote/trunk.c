#include "daemon/remote/trunk.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "proto/channel.h"

enum {
    BEATS_PER_TIMEOUT = 5,
    CLOSE_PAUSE_US = 1000,
};

opd_status trunk_parse_url(const char *url, char host[static NNG_MAXADDRLEN], uint16_t *port,
                           opd_error *error)
{
    bool secure = strncmp(url, TRUNK_SCHEME, strlen(TRUNK_SCHEME)) == 0;
    const char *start = url + (secure ? strlen(TRUNK_SCHEME) : 0);
    const char *colon = strrchr(start, ':');
    const char *digits = colon ? colon + 1 : "";
    size_t length = colon ? (size_t)(colon - start) : 0;
    bool bracketed = length > 2 && start[0] == '[' && start[length - 1] == ']';
    unsigned long number = strtoul(digits, NULL, 10);

    start += bracketed;
    length -= bracketed ? 2 : 0;
    if (!secure || length == 0 || strlen(url) >= NNG_MAXADDRLEN || !digits[0] ||
        digits[strspn(digits, "0123456789")] || number > UINT16_MAX ||
        strcspn(start, bracketed ? "/@;[] " : ":/@;[] ") < length) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected " TRUNK_SCHEME "HOST:PORT, got \"%.200s\"", url);
    }
    memcpy(host, start, length);
    host[length] = '\0';
    *port = (uint16_t)number;
    return OPD_OK;
}

void trunk_begin_greeting(struct pack *pack)
{
    message_begin(pack, "greet");
    pack_int(pack, "version", CHANNEL_VERSION);
    pack_string(pack, "software", PACKAGE_VERSION);
}

opd_status trunk_check_greeting(const struct letter *letter, const char *peer, const char *self,
                                opd_error *error)
{
    if (!letter_is(letter, "greet")) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s did not start with a greeting", peer);
    }
    const char *software = unpack_string(letter_field(letter, "software"), letter->unpacked.zone);
    if (letter_count(letter, "version") != CHANNEL_VERSION) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "%s is release %.40s with channel version %" PRId64 ", and %s is "
                        "release " PACKAGE_VERSION " with version %d; install the same on both",
                        peer, software ? software : "?", letter_count(letter, "version"), self,
                        CHANNEL_VERSION);
    }
    return OPD_OK;
}

void trunk_cut(struct trunk *trunk)
{
    trunk->cut = true;
    (void)sem_post(&trunk->bell);
}

static bool send_bytes(struct trunk *trunk, const char *bytes, size_t size)
{
    (void)pthread_mutex_lock(&trunk->send_lock);
    while (size > 0 && !trunk->cut) {
        (void)nng_aio_set_iov(trunk->sending, 1, &(nng_iov){(void *)bytes, size});
        nng_stream_send(trunk->stream, trunk->sending);
        nng_aio_wait(trunk->sending);
        if (nng_aio_result(trunk->sending) != 0) {
            trunk_cut(trunk);
        } else {
            bytes += nng_aio_count(trunk->sending);
            size -= nng_aio_count(trunk->sending);
        }
    }
    (void)pthread_mutex_unlock(&trunk->send_lock);
    return size == 0;
}

bool trunk_send(struct trunk *trunk, struct letter *letter)
{
    bool sent = letter && send_bytes(trunk, letter->frame, FRAME_HEADER + letter->size);

    if (!letter) {
        trunk_cut(trunk);
    }
    letter_free(letter);
    return sent;
}

bool trunk_send_pack(struct trunk *trunk, struct pack *pack)
{
    pack_end(pack);
    return trunk_send(trunk, letter_from_pack(pack));
}

void trunk_post(struct trunk *trunk, struct letter *letter)
{
    if (!mailbox_put(&trunk->posted, letter, false)) {
        trunk_cut(trunk);
    }
}

/* It wakes every tick, since the timeout changes with the greeting. */
static void *beat(void *argument)
{
    struct trunk *trunk = argument;
    int64_t last_ns = clock_ns();

    if (trunk->opens) {
        (void)send_bytes(trunk, &(char){TRUNK_OPENING}, 1);
    }
    while (!trunk->cut) {
        struct letter *letter = mailbox_take_within(&trunk->posted, TICK_MS);

        if (letter || clock_ns() - last_ns >= trunk->timeout_ms * NS_PER_MS / BEATS_PER_TIMEOUT) {
            (void)trunk_send(trunk, letter ? letter : letter_new(FRAME_BEAT, 0));
            last_ns = clock_ns();
        }
    }
    return NULL;
}

static void start_read(struct trunk *trunk, struct trunk_read *read)
{
    read->taken = 0;
    pending_receive(&read->pending, trunk->stream, read->bytes, sizeof read->bytes);
}

opd_status trunk_init(struct trunk *trunk, nng_stream *stream, int64_t timeout_ms, bool opens,
                      opd_error *error)
{
    *trunk = (struct trunk){.stream = stream,
                            .opens = opens,
                            .timeout_ms = timeout_ms,
                            .send_lock = PTHREAD_MUTEX_INITIALIZER,
                            .heard_ns = clock_ns()};
    (void)sem_init(&trunk->bell, 0, 0);
    (void)nng_stream_set_bool(stream, NNG_OPT_TCP_NODELAY, true);
    mailbox_init(&trunk->posted, SIZE_MAX);
    if (nng_aio_alloc(&trunk->sending, NULL, NULL) == 0 &&
        pending_init(&trunk->reads[0].pending, &trunk->bell) &&
        pending_init(&trunk->reads[1].pending, &trunk->bell)) {
        start_read(trunk, &trunk->reads[0]);
        start_read(trunk, &trunk->reads[1]);
        trunk->has_pulse = pthread_create(&trunk->pulse, NULL, beat, trunk) == 0;
    }
    if (!trunk->has_pulse) {
        trunk_fini(trunk);
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start a thread");
    }
    return OPD_OK;
}

/* nng's close ends the operations that are waiting, but not one that starts just after it. */
void trunk_close(struct trunk *trunk)
{
    trunk->cut = true;
    mailbox_close(&trunk->posted);
    nng_stream_close(trunk->stream);
    while (pthread_mutex_trylock(&trunk->send_lock) != 0) {
        (void)usleep(CLOSE_PAUSE_US);
        nng_stream_close(trunk->stream);
    }
    (void)pthread_mutex_unlock(&trunk->send_lock);
}

void trunk_fini(struct trunk *trunk)
{
    trunk_close(trunk);
    if (trunk->has_pulse) {
        (void)pthread_join(trunk->pulse, NULL);
    }
    pending_fini(&trunk->reads[0].pending);
    pending_fini(&trunk->reads[1].pending);
    nng_aio_free(trunk->sending);
    nng_stream_free(trunk->stream);
    letter_free(trunk->arriving);
    mailbox_fini(&trunk->posted);
    (void)pthread_mutex_destroy(&trunk->send_lock);
    (void)sem_destroy(&trunk->bell);
}

/* True once `to` is full. */
static bool fill(struct trunk *trunk, struct trunk_read *read, char *to, size_t size)
{
    size_t count = size_min(size - trunk->filled, nng_aio_count(read->pending.aio) - read->taken);

    memcpy(to + trunk->filled, read->bytes + read->taken, count);
    read->taken += count;
    trunk->filled += count;
    if (trunk->filled < size) {
        return false;
    }
    trunk->filled = 0;
    return true;
}

/* Takes what has been read, up to the end of a frame. */
static opd_status take(struct trunk *trunk, struct trunk_read *read, struct letter **whole,
                       opd_error *error)
{
    if (!trunk->arriving && fill(trunk, read, trunk->header, FRAME_HEADER) &&
        letter_open(trunk->header, &trunk->arriving, error)) {
        return error->status;
    }
    struct letter *letter = trunk->arriving;
    if (!letter || !fill(trunk, read, letter->body, letter->size)) {
        return OPD_OK;
    }
    if (letter->kind == FRAME_MESSAGE && letter_parse(letter, error)) {
        return error->status;
    }
    trunk->arriving = NULL;
    if (letter->kind == FRAME_BEAT) {
        letter_free(letter);
    } else {
        *whole = letter;
    }
    return OPD_OK;
}

opd_status trunk_receive(struct trunk *trunk, struct letter **letter, opd_error *error)
{
    struct trunk_read *read = &trunk->reads[trunk->turn];

    *letter = NULL;
    if (!read->pending.done && !trunk->cut) {
        bell_wait(&trunk->bell);
    }
    bool done = read->pending.done;
    if (trunk->cut ||
        (done && (nng_aio_result(read->pending.aio) || nng_aio_count(read->pending.aio) == 0))) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the connection was closed");
    }
    if (!done) {
        int64_t timeout_ms = trunk->timeout_ms;

        return clock_ns() - trunk->heard_ns <= timeout_ms * NS_PER_MS
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_DEADLINE_EXCEEDED, "nothing was heard for %" PRId64 " ms",
                              timeout_ms);
    }
    trunk->heard_ns = clock_ns();
    if (take(trunk, read, letter, error)) {
        return error->status;
    }
    if (read->taken == nng_aio_count(read->pending.aio)) {
        start_read(trunk, read);
        trunk->turn ^= 1;
    }
    return OPD_OK;
}
