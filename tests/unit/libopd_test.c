/* libopd against a stand-in that reads requests with the daemon's own parser, and answers with a
 * dense copy of each input. The model's name can make it misbehave. */
#include "proto/messages/request.h"
#include "proto/msgpack/pack.h"
#include "tests/unit/views.h"

#include <endian.h>
#include <opd/client.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cmocka.h>

enum {
    OVERHEAD = 256, /* bytes of a request that are not elements */
    THREADS = 4,
    LENGTH_AT = 1, /* in a frame's head: after the type, and before the id */
    ID_SIZE = 4,
    HEAD_SIZE = LENGTH_AT + 8 + ID_SIZE,
};

static struct {
    char folder[32];
    char url[64];
    int listener;
    pthread_t thread;
    atomic_int requests;
    opd_client *client;
} fixture;

static void pack_echo(struct pack *pack, const struct request *request, size_t size)
{
    pack_success(pack);
    pack_int(pack, "size", (int64_t)size);
    pack_map(pack, "outputs");
    for (size_t i = 0; i < request->input_count; i++) {
        const opd_tensor *input = &request->inputs[i].tensor;
        opd_tensor dense;

        (void)opd_tensor_init(&dense, NULL, input->dtype, input->rank, input->shape, input->format,
                              NULL);
        dense.data = pack_dense_tensor(pack, request->inputs[i].name, &dense);
        (void)opd_tensor_copy(&dense, input, NULL);
    }
    pack_end(pack);
    pack_end(pack);
}

static bool receive(int peer, void *data, size_t size)
{
    return recv(peer, data, size, MSG_WAITALL) == (ssize_t)size;
}

static bool transmit(int peer, const void *data, size_t size)
{
    return send(peer, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

/* Returns whether the connection goes on. */
static bool answer(int peer, char *head, const char *message, size_t size)
{
    struct request request;
    struct pack pack;
    opd_error error;
    bool open = true;

    atomic_fetch_add(&fixture.requests, 1);
    pack_init(&pack);
    if (request_parse(&request, message, size, 1 << 24, &error) != OPD_OK) {
        pack_failure(&pack, &error);
    } else if (request.method == METHOD_CANCEL) {
        pack_success(&pack);
        pack_end(&pack);
    } else if (strcmp(request.model, "hang up") == 0) {
        open = false;
    } else if (strcmp(request.model, "silent") != 0) {
        pack_echo(&pack, &request, size);
    }
    if (pack.size > 0) {
        uint64_t length = htobe64(ID_SIZE + pack.size);

        memcpy(head + LENGTH_AT, &length, sizeof length);
        open = transmit(peer, head, HEAD_SIZE) && transmit(peer, pack.data, pack.size);
    }
    pack_fini(&pack);
    request_fini(&request);
    return open;
}

static void converse(int peer)
{
    char head[HEAD_SIZE];
    bool open = transmit(peer, "\0SP\0\0\x31\0\0", 8) && receive(peer, head, 8);

    while (open && receive(peer, head, sizeof head)) {
        uint64_t length;

        memcpy(&length, head + LENGTH_AT, sizeof length);
        size_t size = be64toh(length) - ID_SIZE;
        char *message = malloc(size);
        open = message && receive(peer, message, size) && answer(peer, head, message, size);
        free(message);
    }
}

static void *serve(void *unused)
{
    int peer;

    while ((peer = accept(fixture.listener, NULL, NULL)) >= 0) {
        converse(peer);
        (void)close(peer);
    }
    return unused;
}

static int start(void **state)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    (void)state;
    (void)snprintf(fixture.folder, sizeof fixture.folder, "/tmp/opd-test-XXXXXX");
    fixture.listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (fixture.listener < 0 || !mkdtemp(fixture.folder)) {
        return -1;
    }
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", fixture.folder);
    (void)snprintf(fixture.url, sizeof fixture.url, "ipc://%s/socket", fixture.folder);
    return bind(fixture.listener, (struct sockaddr *)&address, sizeof address) ||
           listen(fixture.listener, 1) || pthread_create(&fixture.thread, NULL, serve, NULL) ||
           opd_client_new(&fixture.client, fixture.url, NULL);
}

static int stop(void **state)
{
    (void)state;
    opd_client_free(fixture.client);
    (void)shutdown(fixture.listener, SHUT_RDWR);
    (void)pthread_join(fixture.thread, NULL);
    (void)close(fixture.listener);
    (void)unlink(fixture.url + strlen("ipc://"));
    return rmdir(fixture.folder);
}

static opd_status infer(opd_client *client, const char *model, const opd_tensor *tensor,
                        opd_reply **reply, opd_error *error)
{
    opd_request *request = opd_request_new("infer");

    opd_request_add_input(request, "x", tensor);
    opd_request_add_string(request, "model", model);
    opd_status status = opd_client_call(client, request, reply, error);
    opd_request_free(request);
    return status;
}

static opd_status try_model(opd_client *client, const char *model, opd_error *error)
{
    opd_tensor scalar = {.data = &(float){1}, .dtype = OPD_FLOAT32};
    opd_reply *reply;
    opd_status status = infer(client, model, &scalar, &reply, error);

    assert_int_equal(reply == NULL, status != OPD_OK);
    opd_reply_free(reply);
    return status;
}

static size_t distinct_bytes(opd_tensor tensor)
{
    for (int axis = 0; axis < tensor.rank; axis++) {
        if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1) {
            tensor.shape[axis] = 1;
        }
    }
    return opd_tensor_bytes(&tensor);
}

static void any_view_arrives_with_its_format_and_nothing_else(void **state)
{
    (void)state;
    for (int round = 0; round < 2000; round++) {
        opd_tensor shape = random_shape(round % 2 ? 3 : 20);
        struct view view = view_random(&shape, true);
        opd_reply *reply;

        assert_int_equal(infer(fixture.client, "echo", &view.tensor, &reply, NULL), OPD_OK);
        const opd_tensor *output = opd_reply_find_output(reply, "x");
        assert_ptr_equal(output, opd_reply_output(reply, 0));
        assert_true(same_elements(output, &view.tensor));
        assert_int_equal(output->format, opd_tensor_format(&view.tensor));
        assert_int_equal((uintptr_t)output->data % 64, 0);
        assert_in_range(opd_item_int(opd_item_find(opd_reply_root(reply), "size"), 0), 1,
                        distinct_bytes(view.tensor) + OVERHEAD);
        opd_reply_free(reply);
        view_free(&view);
    }
}

static void *call_many_times(void *context)
{
    int32_t *value = context;
    opd_tensor scalar = {.data = value, .dtype = OPD_INT32};

    for (int round = 0; round < 100; round++, *value += THREADS) {
        opd_reply *reply;
        bool right = infer(fixture.client, "echo", &scalar, &reply, NULL) == OPD_OK &&
                     same_elements(opd_reply_output(reply, 0), &scalar);

        opd_reply_free(reply);
        if (!right) {
            return NULL;
        }
    }
    return context;
}

static void threads_share_a_client(void **state)
{
    pthread_t threads[THREADS];
    int32_t values[THREADS];

    (void)state;
    for (int i = 0; i < THREADS; i++) {
        values[i] = i;
        assert_int_equal(pthread_create(&threads[i], NULL, call_many_times, &values[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        void *result;

        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_non_null(result);
    }
}

static void reconnects_and_never_resends(void **state)
{
    int before = atomic_load(&fixture.requests);

    (void)state;
    opd_client_set_retries(fixture.client, 0);
    for (int round = 0; round < 5; round++) {
        assert_int_equal(try_model(fixture.client, "hang up", NULL), OPD_UNAVAILABLE);
        assert_int_equal(try_model(fixture.client, "echo", NULL), OPD_OK);
    }
    assert_true(opd_client_is_connected(fixture.client));
    assert_int_equal(atomic_load(&fixture.requests), before + 10);
}

static void gives_up_and_goes_on(void **state)
{
    (void)state;
    assert_int_equal(try_model(fixture.client, "echo", NULL), OPD_OK);
    opd_client_set_timeout(fixture.client, 50);
    assert_int_equal(try_model(fixture.client, "silent", NULL), OPD_DEADLINE_EXCEEDED);
    opd_client_set_timeout(fixture.client, 0);
    assert_int_equal(try_model(fixture.client, "echo", NULL), OPD_OK);
}

static void says_where_no_daemon_is(void **state)
{
    char url[sizeof fixture.url + 8];
    opd_client *client;
    opd_error error;

    (void)state;
    assert_int_equal(opd_client_new(&client, "/no/scheme", NULL), OPD_INVALID_ARGUMENT);
    assert_null(client);
    (void)snprintf(url, sizeof url, "%s.absent", fixture.url);
    assert_int_equal(setenv("OPD_URL", url, 1), 0);
    assert_int_equal(opd_client_new(&client, NULL, NULL), OPD_OK);
    assert_int_equal(try_model(client, "echo", &error), OPD_UNAVAILABLE);
    assert_non_null(strstr(error.message, url));
    assert_false(opd_client_is_connected(client));
    opd_client_free(client);
}

static void check_refused(opd_request *request, const char *words)
{
    opd_reply *reply;
    opd_error error = {0};

    assert_int_not_equal(opd_client_call(fixture.client, request, &reply, &error), OPD_OK);
    assert_non_null(strstr(error.message, words));
    opd_request_free(request);
}

static void a_bad_request_fails_at_the_call(void **state)
{
    opd_tensor no_data = {.dtype = OPD_FLOAT32};
    opd_request *request = opd_request_new("health");

    (void)state;
    opd_request_add_int(request, "surprise", 1);
    check_refused(request, "surprise");

    request = opd_request_new("infer");
    opd_request_add_input(request, "x", &no_data);
    opd_request_end(request);
    check_refused(request, "tensor \"x\": data is NULL");

    request = opd_request_new("infer");
    opd_request_add_input(request, "x", NULL);
    opd_request_add_input(request, NULL, NULL);
    check_refused(request, "names");

    request = opd_request_new("infer");
    opd_request_add_bool(request, NULL, true);
    check_refused(request, "no key");

    request = opd_request_new("infer");
    opd_request_begin_list(request, "outputs");
    check_refused(request, "still open");

    request = opd_request_new("infer");
    for (int depth = 0; depth < 40; depth++) {
        opd_request_begin_map(request, "deeper");
    }
    check_refused(request, "deep");
    check_refused(NULL, "memory");
}

static void reads_any_reply(void **state)
{
    static const char success[] = "\x83\xa2ok\xc3\xa1l\x93\xfe\xa2hi\xc4\x01z\xa1n\xc0";
    static const char failure[] = "\x82\xa2ok\xc2\xa5"
                                  "error\x82\xa4"
                                  "code\xa3new\xa7message\xa2no";
    opd_reply *reply;
    opd_error error;
    size_t size;

    (void)state;
    assert_int_equal(opd_reply_new(&reply, success, sizeof success - 1, NULL), OPD_OK);
    const opd_item *list = opd_item_find(opd_reply_root(reply), "l");
    assert_string_equal(opd_item_key(opd_reply_root(reply), 1), "l");
    assert_int_equal(opd_item_count(list), 3);
    assert_true(opd_item_double(opd_item_at(list, 0), 0) == -2);
    assert_string_equal(opd_item_string(opd_item_at(list, 1), ""), "hi");
    assert_memory_equal(opd_item_bytes(opd_item_at(list, 2), &size), "z", 1);
    assert_int_equal(size, 1);
    assert_int_equal(opd_item_int(opd_item_at(list, 1), 7), 7);
    assert_null(opd_item_at(list, 3));
    assert_null(opd_item_find(opd_item_find(opd_reply_root(reply), "n"), "deeper"));
    assert_null(opd_reply_output(reply, 0));
    opd_reply_free(reply);

    assert_int_equal(opd_reply_new(&reply, failure, sizeof failure - 1, &error), OPD_INTERNAL);
    assert_string_equal(error.message, "no");
    for (size = 0; size < sizeof success - 1; size++) {
        assert_int_equal(opd_reply_new(&reply, success, size, NULL), OPD_INTERNAL);
        assert_null(reply);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_share_a_client),
        cmocka_unit_test(any_view_arrives_with_its_format_and_nothing_else),
        cmocka_unit_test(reconnects_and_never_resends),
        cmocka_unit_test(gives_up_and_goes_on),
        cmocka_unit_test(says_where_no_daemon_is),
        cmocka_unit_test(a_bad_request_fails_at_the_call),
        cmocka_unit_test(reads_any_reply),
    };

    return cmocka_run_group_tests(tests, start, stop);
}
