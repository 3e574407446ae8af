/* The speed of layout conversions, against memcpy() of the same bytes on as many threads.
 *
 *     convert [DTYPE]
 *
 * Each figure is the best of several rounds, in which the three copies take turns. */
#include "daemon/base/clock.h"
#include "proto/tensor/copy.h"
#include "proto/util/text.h"

#include <opd/tensor.h>
#include <pthreadpool.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_THREADS = 2,
    LEAST_ROUNDS = 5,
    NS_PER_CASE = 500000000,
    SLACK = 64,
};

enum direction {
    PLAIN,
    TO_CHANNELS_LAST,
    TO_CONTIGUOUS,
    DIRECTIONS,
};

static const struct bench_case {
    int64_t shape[4];
    size_t misalignment; /* of the contiguous side, as in a message */
} cases[] = {
    {{1, 3, 224, 224}, 0}, {{1, 3, 224, 224}, 5},  {{1, 3, 640, 640}, 0},  {{32, 3, 224, 224}, 0},
    {{1, 64, 56, 56}, 0},  {{1, 64, 112, 112}, 0}, {{1, 64, 112, 112}, 5}, {{8, 64, 112, 112}, 0},
    {{1, 256, 14, 14}, 0}, {{1, 256, 56, 56}, 0},  {{1, 256, 56, 56}, 5},  {{1, 256, 64, 64}, 0},
    {{8, 256, 56, 56}, 0}, {{1, 64, 128, 128}, 0}, {{1, 256, 28, 28}, 0},
};

struct job {
    const struct copy *copy; /* NULL for memcpy() */
    char *to;
    const char *from;
    size_t bytes;
    size_t parts;
};

static void run_part(void *context, size_t part)
{
    const struct job *job = context;
    size_t start = job->bytes * part / job->parts;

    if (job->copy) {
        copy_run(job->copy, job->to, job->from, part, job->parts);
    } else {
        memcpy(job->to + start, job->from + start, job->bytes * (part + 1) / job->parts - start);
    }
}

/* Twice, so that the timed run finds the caches as it would leave them. */
static int64_t time_job(pthreadpool_t pool, struct job *job)
{
    pthreadpool_parallelize_1d(pool, run_part, job, job->parts, 0);
    int64_t start = clock_ns();
    pthreadpool_parallelize_1d(pool, run_part, job, job->parts, 0);
    return clock_ns() - start;
}

static void time_jobs(pthreadpool_t pool, struct job *jobs, int64_t *best)
{
    int64_t end = clock_ns() + NS_PER_CASE;

    for (int round = 0; round < LEAST_ROUNDS || clock_ns() < end; round++) {
        for (int i = 0; i < DIRECTIONS; i++) {
            int64_t time = time_job(pool, &jobs[i]);

            best[i] = round == 0 || time < best[i] ? time : best[i];
        }
    }
}

static bool measure(pthreadpool_t pool, const struct bench_case *item, opd_dtype dtype)
{
    size_t threads = pthreadpool_get_threads_count(pool);
    struct copy copies[DIRECTIONS];
    int64_t best[DIRECTIONS] = {0};
    opd_tensor planes;
    opd_tensor pixels;

    if (opd_tensor_init(&planes, NULL, dtype, 4, item->shape, OPD_CONTIGUOUS, NULL) != OPD_OK ||
        opd_tensor_init(&pixels, NULL, dtype, 4, item->shape, OPD_CHANNELS_LAST, NULL) != OPD_OK) {
        return false;
    }
    size_t bytes = opd_tensor_bytes(&planes);
    size_t half = (bytes / SLACK + 2) * SLACK;
    char *memory = aligned_alloc(SLACK, 2 * half);
    if (!memory) {
        return false;
    }
    memset(memory, 1, 2 * half);
    char *first = memory + item->misalignment;
    char *last = memory + half;
    copy_init(&copies[TO_CHANNELS_LAST], &pixels, &planes);
    copy_init(&copies[TO_CONTIGUOUS], &planes, &pixels);
    struct job jobs[DIRECTIONS] = {
        [PLAIN] = {NULL, last, first, bytes, threads},
        [TO_CHANNELS_LAST] = {&copies[TO_CHANNELS_LAST], last, first, bytes, threads},
        [TO_CONTIGUOUS] = {&copies[TO_CONTIGUOUS], first, last, bytes, threads},
    };
    time_jobs(pool, jobs, best);
    free(memory);
    (void)printf("%-16s  %-7s  %7zu  %11.1f  %16.2f  %13.2f\n", list_text(4, item->shape).text,
                 item->misalignment ? "no" : "yes", threads, (double)bytes / (double)best[PLAIN],
                 (double)best[PLAIN] / (double)best[TO_CHANNELS_LAST],
                 (double)best[PLAIN] / (double)best[TO_CONTIGUOUS]);
    return true;
}

int main(int argc, char **argv)
{
    opd_dtype dtype = opd_dtype_from_name(argc > 1 ? argv[1] : "float32");
    bool done = true;

    if (argc > 2 || dtype == OPD_DTYPE_NONE) {
        (void)fputs("usage: convert [DTYPE]\n", stderr);
        return 2;
    }
    (void)puts("SHAPE             ALIGNED  THREADS  MEMCPY GB/S  TO CHANNELS-LAST  TO CONTIGUOUS");
    for (size_t threads = 1; done && threads <= MOST_THREADS; threads++) {
        pthreadpool_t pool = pthreadpool_create(threads);

        done = pool != NULL;
        for (size_t i = 0; done && i < sizeof cases / sizeof *cases; i++) {
            done = measure(pool, &cases[i], dtype);
        }
        pthreadpool_destroy(pool);
    }
    if (!done) {
        (void)fputs("convert: out of memory\n", stderr);
    }
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
