#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/registry/host.h"
#include "daemon/registry/thread_pool.h"

enum {
    MOST_TASKS = 40,
    POSTINGS = 20000
};

struct tally {
    const opd_host *host;
    int calls[MOST_TASKS];
    int mistakes;
};

static void count_call(void *context, size_t index)
{
    ((struct tally *)context)->calls[index]++;
}

static void post_many(void *context, size_t unused)
{
    struct tally *tally = context;

    (void)unused;
    for (size_t posting = 0; posting < POSTINGS; posting++) {
        size_t count = posting * 7 % (MOST_TASKS + 1);

        tally->host->parallel(tally->host, count, count_call, tally);
        for (size_t i = 0; i < MOST_TASKS; i++) {
            tally->mistakes += tally->calls[i] != (i < count);
            tally->calls[i] = 0;
        }
    }
}

static void every_task_has_run_once_when_parallel_returns(void **state)
{
    (void)state;
    for (size_t threads = 1; threads <= 5; threads++) {
        opd_host host;
        opd_error error;
        struct tally tally = {.host = &host};

        assert_int_equal(host_init(&host, threads, 0, &error), OPD_OK);
        thread_pool_run(&host, post_many, &tally);
        assert_int_equal(tally.mistakes, 0);
        host_fini(&host);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_has_run_once_when_parallel_returns)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
