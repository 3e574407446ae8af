#include "daemon/worker/jobs/task_results.h"

#include <opd/tensor.h>

#include "daemon/base/memory.h"
#include "daemon/worker/tasks/task_options.h"
#include "plugins/common/element.h"

enum {
    EMPTY_LIST_BYTES = 5 /* as pack_array() writes one */
};

static task_decoder *const decoders[TASK_TYPES] = {
    [TASK_DETECT] = detect_sample,
    [TASK_SEGMENT] = segment_sample,
    [TASK_EMBED] = embed_sample,
    [TASK_RENDER] = render_sample,
};

static void empty_results(struct job_item *item)
{
    pack_fini(&item->results);
    pack_array(&item->results, NULL);
    pack_fini(&item->drawings);
    pack_array(&item->drawings, NULL);
    item->result_count = 0;
}

opd_status task_results_begin(struct worker_job *job, struct job_item *item, opd_error *error)
{
    struct task_options *options = pool_allocate(&job->pool, 1, sizeof *options);

    if (!options) {
        return FAIL_NO_MEMORY(error);
    }
    item->task = options;
    empty_results(item);
    return task_options_init(options, &job->model->interface, &item->request, &job->pool, error);
}

int64_t task_results_rows(const struct job_item *item)
{
    const struct request *request = &item->request;

    return layout_size(item->task->layout, 'n', request->inputs[request->task.input].tensor.shape);
}

/* An output of another dtype is copied with its strides. */
static bool view_output(const opd_tensor *output, const char *name, struct pool *pool,
                        struct output_view *view)
{
    int64_t first;
    int64_t end;

    *view = (struct output_view){name, !dtype_is_float(output->dtype), output->rank,
                                 .data = output->data};
    for (int axis = 0; axis < output->rank; axis++) {
        view->shape[axis] = output->shape[axis];
        view->strides[axis] = output->strides[axis];
    }
    if (output->dtype == OPD_FLOAT32) {
        return true;
    }
    opd_tensor_span(output, &first, &end);
    size_t count = (size_t)(end - first);
    float *copy =
        memory_fits(count * sizeof *copy) ? pool_allocate(pool, count, sizeof *copy) : NULL;
    for (int64_t i = first; copy && i < end; i++) {
        copy[i - first] = (float)tensor_get(output, i);
    }
    view->data = copy ? copy - first : NULL;
    return copy != NULL;
}

/* A tensor is its own picture. */
static void locate(const struct job_item *item, int64_t index, struct task_sample *sample)
{
    const struct request_input *input = &item->request.inputs[item->request.task.input];
    int64_t width = layout_size(item->task->layout, 'w', input->tensor.shape);
    int64_t height = layout_size(item->task->layout, 'h', input->tensor.shape);
    struct rectangle whole = {.size = {width, height}};

    if (!input->picture) {
        sample->transform =
            (struct transform){{1, 1}, {0, 0}, {width, height}, whole, {width, height}, whole};
        return;
    }
    sample->transform = preprocess_transform(input->preprocess, input->picture, index);
    sample->source = item->pictures[item->request.task.input] + (input->picture->files ? index : 0);
    sample->in_source = input->picture->files ? 0 : index;
}

static opd_status add_sample(struct job_item *item, struct task_sample sample, int64_t index,
                             opd_error *error)
{
    struct pool scratch = {0};

    sample.scratch = &scratch;
    sample.drawings = &item->drawings;
    locate(item, index, &sample);
    size_t start = item->results.size;
    opd_status status = decoders[item->request.task.type](&sample, &item->results, error);
    pool_fini(&scratch);
    item->result_count++;
    item->found_any |= item->results.size - start > EMPTY_LIST_BYTES;
    if (!status && item->results.size + item->drawings.size > sample.max_bytes) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the results pass the limit of %zu bytes (--max-request-bytes)",
                        sample.max_bytes);
    }
    return status;
}

void task_results_add(struct worker_job *job, struct job_item *item, const struct run *run,
                      int64_t first, int64_t count, int64_t row, int64_t rows)
{
    const struct interface *interface = &job->model->interface;
    struct pool pool = {0};
    struct output_view *views = pool_allocate(&pool, interface->output_count, sizeof *views);
    struct task_sample sample = {item->task, views, interface->output_count, rows,
                                 .max_bytes = job->worker->engine.max_bytes};
    bool viewed = views != NULL;
    opd_error error;

    for (size_t i = 0; viewed && i < interface->output_count; i++) {
        opd_tensor output = run_output(run, i);

        viewed = view_output(&output, interface->outputs[i].name, &pool, &views[i]);
    }
    if (first == 0) {
        empty_results(item);
    }
    opd_status status = viewed ? OPD_OK : FAIL_NO_MEMORY(&error);
    for (int64_t i = 0; !status && i < count; i++) {
        sample.row = row + i;
        status = add_sample(item, sample, first + i, &error);
        job_tell_progress(job);
    }
    if (status) {
        item->refusal = error;
    }
    pool_fini(&pool);
}
