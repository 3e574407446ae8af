/* One sample of a task's request, once it has run. Each task turns that into one item of its reply.
 */
#ifndef WORKER_TASKS_TASK_SAMPLE_H
#define WORKER_TASKS_TASK_SAMPLE_H

#include "daemon/worker/decoders/decoding.h"
#include "daemon/worker/image/samples.h"

/* What is settled once for a request. */
struct task_options {
    struct task task; /* the model's, with what the request overrides */
    const struct task_request *request;
    enum axes layout; /* of the picture's input */
    enum color color;
    const struct port *port; /* the output that has the labels, or that is read */
    size_t output;

    const struct decoder *decoder;
    const bool *classes; /* as in struct decoding */
    size_t class_count;
};

struct task_sample {
    const struct task_options *options;
    const struct output_view *outputs; /* of the whole run */
    size_t output_count;
    int64_t rows;
    int64_t row;
    struct transform transform;
    struct image_samples *source; /* NULL if the request has a tensor */
    int64_t in_source;
    struct pool *scratch;  /* which ends with the sample */
    struct pack *drawings; /* for `draw`: an open array, which gets one item too */
    size_t max_bytes;      /* of the results */
};

typedef opd_status task_decoder(const struct task_sample *sample, struct pack *results,
                                opd_error *error);

task_decoder detect_sample;
task_decoder segment_sample;
task_decoder embed_sample;
task_decoder render_sample;

#endif
