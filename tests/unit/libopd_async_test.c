/* libopd's asynchronous calls. The test plays the daemon by hand, on the client's own thread, and
 * drives the client only when its descriptor is readable, as an event loop would. */
#include "proto/msgpack/pack.h"
#include "proto/util/address.h"

#include <arpa/inet.h>
#include <endian.h>
#include <limits.h>
#include <opd/client.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

enum {
    PATIENCE_MS = 60000,
    MANY = 1000,
    BIG = 32 << 20, /* more than the sockets hold */
};

static int listener;
static opd_client *client;

struct outcome {
    int count;
    int64_t value;
    opd_error error;
};

struct question {
    uint32_t id;
    int64_t value;
    int64_t timeout_ms;
    char token[16];
};

static int start(void **state)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    char url[32];

    (void)state;
    listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, size) || listen(listener, 8) ||
        getsockname(listener, (struct sockaddr *)&address, &size) ||
        setenv("OPD_TOKEN", "inherited", 1)) {
        return -1;
    }
    (void)snprintf(url, sizeof url, "tcp://127.0.0.1:%d", ntohs(address.sin_port));
    return opd_client_new(&client, url, NULL);
}

static int stop(void **state)
{
    (void)state;
    opd_client_free(client);
    return close(listener);
}

/* One turn of the event loop; returns whether `fd`, which may be -1, is ready. */
static bool turn(int fd, short events)
{
    struct pollfd watched[] = {{fd, events, 0}, {opd_client_fd(client), POLLIN, 0}};

    assert_true(poll(watched, 2, PATIENCE_MS) > 0);
    if (watched[1].revents) {
        (void)opd_client_dispatch(client, 0);
    }
    return watched[0].revents != 0;
}

static void await(const struct outcome *outcome)
{
    while (outcome->count == 0) {
        (void)turn(-1, 0);
    }
    assert_int_equal(outcome->count, 1);
}

/* Returns false if the client closes first. */
static bool receive(int peer, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        if (turn(peer, POLLIN)) {
            ssize_t part = recv(peer, (char *)data + done, size - done, 0);

            if (part <= 0) {
                return false;
            }
            done += (size_t)part;
        }
    }
    return true;
}

static void transmit(int peer, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        if (turn(peer, POLLOUT)) {
            ssize_t part = send(peer, (const char *)data + done, size - done, MSG_DONTWAIT);

            assert_true(part > 0);
            done += (size_t)part;
        }
    }
}

static int accept_silently(void)
{
    char greeting[8];

    while (!turn(listener, POLLIN)) {
    }
    int peer = accept(listener, NULL, NULL);
    assert_true(receive(peer, greeting, sizeof greeting));
    assert_memory_equal(greeting, "\0SP\0\0\x30\0\0", sizeof greeting);
    return peer;
}

static int accept_peer(void)
{
    int peer = accept_silently();

    transmit(peer, "\0SP\0\0\x31\0\0", 8);
    return peer;
}

static void expect_the_end(int peer)
{
    assert_false(receive(peer, &(char){0}, 1));
    (void)close(peer);
}

static struct question next_question(int peer)
{
    struct question question = {0};
    uint64_t length = 0;
    opd_reply *parsed;

    assert_true(receive(peer, &length, sizeof length));
    assert_true(receive(peer, &question.id, sizeof question.id));
    size_t size = be64toh(length) - sizeof question.id;
    char *message = malloc(size);
    assert_true(message && receive(peer, message, size));
    assert_int_equal(opd_reply_new(&parsed, message, size, NULL), OPD_OK); /* it has "ok" */
    const opd_item *root = opd_reply_root(parsed);
    question.value = opd_item_int(opd_item_find(root, "value"), -1);
    question.timeout_ms = opd_item_int(opd_item_find(root, "timeout_ms"), 0);
    (void)snprintf(question.token, sizeof question.token, "%s",
                   opd_item_string(opd_item_find(root, "token"), ""));
    opd_reply_free(parsed);
    free(message);
    return question;
}

static void reply_with(int peer, struct question question, struct pack *pack)
{
    uint64_t length = htobe64(sizeof question.id + pack->size);

    transmit(peer, &length, sizeof length);
    transmit(peer, &question.id, sizeof question.id);
    transmit(peer, pack->data, pack->size);
    pack_fini(pack);
}

static void answer(int peer, struct question question)
{
    size_t padding = question.value == BIG ? BIG : 1;
    struct pack pack;

    pack_init(&pack);
    pack_success(&pack);
    memset(pack_bin(&pack, "padding", padding), 0, padding);
    pack_int(&pack, "value", question.value);
    pack_end(&pack);
    reply_with(peer, question, &pack);
}

static void refuse(int peer, struct question question, opd_status status)
{
    struct pack pack;

    pack_init(&pack);
    pack_failure(&pack, &(opd_error){status, "refused"});
    reply_with(peer, question, &pack);
}

/* Refuses it, as a daemon that lacks the method does. */
static void expect_cancel(int peer, struct question request)
{
    static const char opening[] = "\xdf\0\0\0\x03\xa1v\x01\xa6method\xa6"
                                  "cancel\xa3ids\x91\xce";
    char message[sizeof opening - 1 + sizeof request.id];
    struct question cancel = {0};
    uint64_t length = 0;

    assert_true(receive(peer, &length, sizeof length));
    assert_int_equal(be64toh(length), sizeof cancel.id + sizeof message);
    assert_true(receive(peer, &cancel.id, sizeof cancel.id));
    assert_true(receive(peer, message, sizeof message));
    assert_memory_equal(message, opening, sizeof opening - 1);
    assert_memory_equal(message + sizeof opening - 1, &request.id, sizeof request.id);
    refuse(peer, cancel, OPD_NOT_FOUND);
}

static void record(void *context, opd_reply *reply, const opd_error *error)
{
    struct outcome *outcome = context;

    assert_true(!reply != !error);
    outcome->count++;
    outcome->value = opd_item_int(opd_item_find(opd_reply_root(reply), "value"), -1);
    outcome->error = error ? *error : (opd_error){0};
    opd_reply_free(reply);
}

static opd_request *request_of(int64_t value)
{
    static char bulk[BIG];
    opd_request *request = opd_request_new("echo");

    opd_request_add_bool(request, "ok", true);
    opd_request_add_bytes(request, "bulk", bulk, value == BIG ? BIG : 0);
    opd_request_add_int(request, "value", value);
    return request;
}

static uint64_t submit_request(opd_request *request, struct outcome *outcome)
{
    uint64_t id = 0;

    *outcome = (struct outcome){0};
    assert_int_equal(opd_client_submit(client, request, record, outcome, &id, NULL), OPD_OK);
    assert_int_equal(outcome->count, 0);
    opd_request_free(request);
    return id;
}

static uint64_t submit(int64_t value, struct outcome *outcome)
{
    return submit_request(request_of(value), outcome);
}

static void expect_answer(const struct outcome *outcome, int64_t value)
{
    await(outcome);
    assert_int_equal(outcome->value, value);
}

static void expect_failure(const struct outcome *outcome, opd_status status, const char *words)
{
    await(outcome);
    assert_int_equal(outcome->error.status, status);
    assert_non_null(strstr(outcome->error.message, words));
}

static void replies_come_in_any_order(void **state)
{
    static struct outcome outcomes[MANY];
    static struct question questions[MANY];

    (void)state;
    for (int i = 0; i < MANY; i++) {
        (void)submit(i == 7 ? BIG : i, &outcomes[i]);
    }
    assert_int_equal(opd_client_pending(client), MANY);
    int peer = accept_peer();
    for (int i = 0; i < MANY; i++) {
        questions[i] = next_question(peer);
    }
    for (int i = 0; i < MANY; i++) {
        answer(peer, questions[i * 37 % MANY]);
    }
    for (int i = 0; i < MANY; i++) {
        expect_answer(&outcomes[i], i == 7 ? BIG : i);
    }
    assert_int_equal(opd_client_dispatch(client, -1), 0);
    assert_int_equal(poll(&(struct pollfd){opd_client_fd(client), POLLIN, 0}, 1, 0), 0);
    (void)close(peer);
}

static void a_retry_takes_a_new_connection_and_spares_the_rest(void **state)
{
    struct outcome slow;
    struct outcome retried;
    opd_request *request = request_of(2);

    (void)state;
    (void)submit(1, &slow);
    opd_request_add_int(request, "timeout_ms", PATIENCE_MS);
    (void)submit_request(request, &retried);
    int old = accept_peer();
    struct question waiting = next_question(old);
    struct question first = next_question(old);
    refuse(old, first, OPD_UNAVAILABLE);

    int peer = accept_peer();
    struct question second = next_question(peer);
    (void)close(peer);
    peer = accept_peer();
    struct question third = next_question(peer);
    answer(peer, third);
    answer(old, waiting);
    expect_answer(&retried, 2);
    expect_answer(&slow, 1);
    assert_int_equal(first.timeout_ms, PATIENCE_MS);
    assert_in_range(second.timeout_ms, third.timeout_ms + 1, first.timeout_ms - 1);
    expect_the_end(old);
    (void)close(peer);
}

static void retries_are_few_and_only_for_unavailable(void **state)
{
    struct outcome outcome;
    int peer = -1;

    (void)state;
    opd_client_set_retries(client, 100);
    (void)submit(1, &outcome);
    for (int attempt = 0; attempt < 3; attempt++) {
        int old = peer;

        peer = accept_peer();
        refuse(peer, next_question(peer), OPD_UNAVAILABLE);
        if (old >= 0) {
            expect_the_end(old);
        }
    }
    expect_failure(&outcome, OPD_UNAVAILABLE, "refused");

    (void)submit(2, &outcome);
    refuse(peer, next_question(peer), OPD_WORKER_CRASHED);
    expect_failure(&outcome, OPD_WORKER_CRASHED, "refused");

    opd_request *hurried = request_of(3);
    opd_request_add_int(hurried, "timeout_ms", 1);
    (void)submit_request(hurried, &outcome);
    refuse(peer, next_question(peer), OPD_UNAVAILABLE);
    expect_failure(&outcome, OPD_UNAVAILABLE, "refused");
    (void)close(peer);
}

static void a_connection_that_closed_while_idle_costs_no_retry(void **state)
{
    struct outcome outcome;

    (void)state;
    opd_client_set_retries(client, 0);
    for (int round = 0; round < 2; round++) {
        (void)submit(round, &outcome);
        int peer = accept_peer();
        answer(peer, next_question(peer));
        expect_answer(&outcome, round);
        (void)close(peer);
        assert_int_equal(poll(&(struct pollfd){opd_client_fd(client), POLLIN, 0}, 1, PATIENCE_MS),
                         1);
    }
}

static void a_time_limit_ends_one_call(void **state)
{
    struct outcome patient;
    struct outcome hurried;

    (void)state;
    (void)submit(1, &patient);
    int peer = accept_peer();
    struct question first = next_question(peer);
    opd_client_set_timeout(client, 20);
    (void)submit(2, &hurried);
    struct question late = next_question(peer);
    expect_failure(&hurried, OPD_DEADLINE_EXCEEDED, "within 20 ms");
    expect_cancel(peer, late);
    answer(peer, late);
    answer(peer, first);
    expect_answer(&patient, 1);
    assert_int_equal(hurried.count, 1);
    expect_the_end(peer); /* it was silent for a whole time limit */
}

static void cancelling_in_the_middle_of_a_frame_spares_the_rest(void **state)
{
    struct outcome outcomes[3];

    (void)state;
    uint64_t begun = submit(BIG, &outcomes[0]);
    uint64_t unsent = submit(1, &outcomes[1]);
    uint64_t kept = submit(2, &outcomes[2]);
    int peer = accept_peer();
    assert_true(opd_client_cancel(client, begun));
    assert_true(opd_client_cancel(client, unsent));
    assert_false(opd_client_cancel(client, unsent));
    assert_int_equal(opd_client_pending(client), 1);
    struct question late = next_question(peer);
    expect_cancel(peer, late);
    refuse(peer, late, OPD_TOO_LARGE);
    answer(peer, next_question(peer));
    expect_answer(&outcomes[2], 2);
    assert_false(opd_client_cancel(client, kept));
    assert_int_equal(outcomes[0].count + outcomes[1].count, 0);
    (void)close(peer);
}

static void *call_and_wait(void *unused)
{
    opd_request *request = request_of(5);
    opd_reply *reply;

    (void)unused;
    (void)opd_client_call(client, request, &reply, NULL);
    opd_request_free(request);
    return reply;
}

static void blocking_calls_share_the_connection(void **state)
{
    struct outcome outcome;
    pthread_t thread;
    void *reply;

    (void)state;
    (void)submit(1, &outcome);
    int peer = accept_peer();
    struct question first = next_question(peer);
    assert_int_equal(pthread_create(&thread, NULL, call_and_wait, NULL), 0);
    struct question second = next_question(peer);
    answer(peer, first);
    expect_answer(&outcome, 1);
    answer(peer, second);
    assert_int_equal(pthread_join(thread, &reply), 0);
    assert_int_equal(opd_item_int(opd_item_find(opd_reply_root(reply), "value"), 0), 5);
    opd_reply_free(reply);
    (void)close(peer);
}

static void freeing_runs_the_callbacks(void **state)
{
    struct outcome outcome;

    (void)state;
    (void)submit(1, &outcome);
    assert_int_equal(opd_client_dispatch(client, 1), 0);
    opd_client_free(client);
    client = NULL;
    expect_failure(&outcome, OPD_UNAVAILABLE, "closed");
}

static void tokens(void **state)
{
    struct outcome outcomes[4];
    opd_request *request = request_of(0);
    char too_long[2000] = {0};

    (void)state;
    (void)submit(0, &outcomes[0]);
    opd_request_add_string(request, "token", "own");
    (void)submit_request(request, &outcomes[1]);
    assert_int_equal(opd_client_set_token(client, "set", NULL), OPD_OK);
    memset(too_long, 'x', sizeof too_long - 1);
    assert_int_equal(opd_client_set_token(client, too_long, NULL), OPD_INVALID_ARGUMENT);
    (void)submit(0, &outcomes[2]);
    assert_int_equal(opd_client_set_token(client, NULL, NULL), OPD_OK);
    (void)submit(0, &outcomes[3]);

    int peer = accept_peer();
    for (int i = 0; i < 4; i++) {
        struct question question = next_question(peer);

        assert_string_equal(question.token, ((const char *[]){"inherited", "own", "set", ""})[i]);
        answer(peer, question);
        expect_answer(&outcomes[i], 0);
    }
    (void)close(peer);
}

static void a_peer_that_is_not_opd(void **state)
{
    struct outcome outcome;

    (void)state;
    opd_client_set_retries(client, 0);
    (void)submit(1, &outcome);
    int peer = accept_silently();
    transmit(peer, "HTTP/1.1 400", 12);
    expect_failure(&outcome, OPD_UNAVAILABLE, "does not speak");
    (void)close(peer);

    (void)submit(1, &outcome);
    peer = accept_peer();
    transmit(peer, "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff", 12);
    expect_failure(&outcome, OPD_INTERNAL, "no frame");
    (void)close(peer);
}

static void checks_urls(void **state)
{
    static const char *const bad[] = {"ipc://",     "tcp://host",    "tcp://:1",
                                      "tcp://h:0",  "tcp://h:65536", "tcp://::1:5",
                                      "tcp://[]:1", "tcp://h:1/",    "tls+tcp://h:1"};
    opd_client *other;

    (void)state;
    for (size_t i = 0; i < sizeof bad / sizeof bad[0]; i++) {
        assert_int_equal(opd_client_new(&other, bad[i], NULL), OPD_INVALID_ARGUMENT);
    }
    assert_int_equal(opd_client_new(&other, "tcp://[::1]:65535", NULL), OPD_OK);
    opd_client_free(other);
}

static void expect_address(const char *service, const char *expected)
{
    char url[PATH_MAX];

    assert_int_equal(address_find(url, sizeof url, service, NULL), OPD_OK);
    assert_string_equal(url, expected);
}

static void prefers_this_users_daemon_to_the_service(void **state)
{
    char runtime[] = "/tmp/opd-test-XXXXXX";
    char folder[64];
    char own[96];
    char service[64];

    (void)state;
    assert_true(mkdtemp(runtime) && setenv("XDG_RUNTIME_DIR", runtime, 1) == 0);
    (void)snprintf(folder, sizeof folder, "%s/opd", runtime);
    (void)snprintf(own, sizeof own, "ipc://%s/opd.sock", folder);
    (void)snprintf(service, sizeof service, "ipc://%s/service", runtime);
    expect_address(service, own);
    assert_int_equal(mkfifo(service + strlen("ipc://"), 0600), 0);
    expect_address(service, service);
    assert_int_equal(mkdir(folder, 0700) || mkfifo(own + strlen("ipc://"), 0600), 0);
    expect_address(service, own);
    assert_int_equal(unlink(own + strlen("ipc://")) || unlink(service + strlen("ipc://")) ||
                         rmdir(folder) || rmdir(runtime),
                     0);
}

#define WITH_CLIENT(test) cmocka_unit_test_setup_teardown(test, start, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_CLIENT(replies_come_in_any_order),
        WITH_CLIENT(a_retry_takes_a_new_connection_and_spares_the_rest),
        WITH_CLIENT(retries_are_few_and_only_for_unavailable),
        WITH_CLIENT(a_connection_that_closed_while_idle_costs_no_retry),
        WITH_CLIENT(a_time_limit_ends_one_call),
        WITH_CLIENT(cancelling_in_the_middle_of_a_frame_spares_the_rest),
        WITH_CLIENT(blocking_calls_share_the_connection),
        WITH_CLIENT(freeing_runs_the_callbacks),
        WITH_CLIENT(tokens),
        WITH_CLIENT(a_peer_that_is_not_opd),
        cmocka_unit_test(checks_urls),
        cmocka_unit_test(prefers_this_users_daemon_to_the_service),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
