#include "daemon/server/api/tensor_steps.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/server/api/pipeline_reply.h"
#include "proto/messages/request_check.h"
#include "proto/util/text.h"

/* One of the pipeline's tensors, in this run. */
struct tensor_value {
    bool is_needed;
    bool is_result;
    int64_t top_k;
    opd_tensor tensor;
    const msgpack_object *picture; /* in place of the tensor, for an input */
    const msgpack_object *classes;
};

static bool is_selected(const struct request *request, const char *output)
{
    bool selected = !request->outputs;

    for (size_t i = 0; !selected && i < request->output_count; i++) {
        selected = strcmp(request->outputs[i], output) == 0;
    }
    return selected;
}

static opd_status check_batch(const struct pipeline *pipeline, const struct request *request,
                              opd_error *error)
{
    int64_t samples = request_samples(request);

    if (pipeline->max_batch_size > 0 && samples < 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the inputs differ in their number of samples, on axis 0");
    }
    if (pipeline->max_batch_size > 0 && samples > pipeline->max_batch_size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the inputs have %" PRId64 " samples; the limit is %" PRId64
                        " (the model's max_batch_size)",
                        samples, pipeline->max_batch_size);
    }
    return OPD_OK;
}

/* Only the steps that lead to a selected output run. */
static void choose_steps(struct pipeline_run *run)
{
    const struct pipeline *pipeline = run->pipeline;
    struct tensor_value *values = run->values;

    for (uint64_t rest = run->final; rest; rest &= ~run->wanted) {
        size_t index = (size_t)__builtin_ctzll(rest);
        const struct pipeline_step *step = &pipeline->steps[index];

        run->wanted |= step_bit(index);
        run->steps[index].items = 1;
        rest |= step->needs;
        for (size_t i = 0; i < step->inputs.count; i++) {
            values[step->inputs.items[i].tensor].is_needed = true;
        }
    }
}

static opd_status begin(struct pipeline_run *run, opd_error *error)
{
    const struct pipeline *pipeline = run->pipeline;
    const struct request *request = &run->call->request;
    const msgpack_object *inputs = unpack_find(&request->unpacked.data, "inputs");
    struct tensor_value *values = pool_allocate(&run->pool, pipeline->tensor_count, sizeof *values);

    if (!values) {
        return FAIL_NO_MEMORY(error);
    }
    run->values = values;
    for (size_t i = 0; i < pipeline->input_count; i++) {
        values[i].tensor = request->inputs[i].tensor;
        values[i].picture =
            request->inputs[i].picture ? unpack_find(inputs, pipeline->inputs[i].name) : NULL;
    }
    for (size_t i = 0; i < pipeline->output_count; i++) {
        const char *name = pipeline->outputs[i].name;
        size_t tensor = pipeline->input_count + i;

        if (is_selected(request, name)) {
            values[tensor].is_needed = values[tensor].is_result = true;
            values[tensor].top_k =
                request->top_k ? request->top_k : request_top_k_of(request, name);
            run->final |= step_bit(pipeline->tensors[tensor].producer);
        }
    }
    choose_steps(run);
    return check_batch(pipeline, request, error);
}

/* A tensor gains or loses a batch axis of size 1 where only one side has that axis. */
static opd_tensor with_rank(opd_tensor tensor, int rank)
{
    if (rank == tensor.rank + 1) {
        memmove(tensor.shape + 1, tensor.shape, (size_t)tensor.rank * sizeof *tensor.shape);
        memmove(tensor.strides + 1, tensor.strides, (size_t)tensor.rank * sizeof *tensor.strides);
        tensor.shape[0] = 1;
    } else if (rank >= 0 && rank == tensor.rank - 1 && tensor.shape[0] == 1) {
        memmove(tensor.shape, tensor.shape + 1, (size_t)rank * sizeof *tensor.shape);
        memmove(tensor.strides, tensor.strides + 1, (size_t)rank * sizeof *tensor.strides);
    } else {
        return tensor;
    }
    tensor.rank = rank;
    tensor.format = OPD_FORMAT_NONE;
    return tensor;
}

/* Between steps, a tensor stays as its model leaves it, so channels stay last. */
static const char *choose_format(const struct pipeline_run *run, const struct pipeline_step *step)
{
    const struct tensor_value *values = run->values;
    opd_format format = run->model->members.reshapes ? OPD_CONTIGUOUS : OPD_FORMAT_ANY;

    for (size_t i = 0; i < step->outputs.count; i++) {
        size_t tensor = step->outputs.items[i].tensor;

        if (values[tensor].is_result && !run->model->members.reshapes &&
            (format == OPD_FORMAT_ANY || format == OPD_CONTIGUOUS)) {
            format = request_output_format(
                &run->call->request,
                run->pipeline->outputs[tensor - run->pipeline->input_count].rank);
        }
    }
    return format == OPD_FORMAT_ANY ? "any" : opd_format_name(format);
}

/* `triton` is set if the member reshapes tensors. */
static opd_tensor fit_input(const struct triton_config *triton, const struct interface *member,
                            const char *name, opd_tensor tensor, opd_error *fault)
{
    const struct port *own = ports_find(member->inputs, member->input_count, name);
    struct port port = own ? *own : (struct port){.name = name, .rank = PORT_FREE};

    if (triton) {
        triton_ports_declare(&triton->ports, true, &port);
    }
    tensor = with_rank(tensor, port.rank);
    if (triton && !fault->status && triton_ports_take(&triton->ports, name, &tensor, fault)) {
        (void)error_prefix(fault, "input \"%.100s\": ", name);
    }
    return tensor;
}

static void write_request(struct pipeline_run *run, struct step_request *request,
                          const struct interface *member, struct step_message *message)
{
    const struct pipeline_step *step = &run->pipeline->steps[request->step];
    const struct pipeline_binding *outputs = step->outputs.items;
    const struct tensor_value *values = run->values;
    struct pack *pack = &message->pack;

    pack_string(pack, "method", "infer");
    pack_string(pack, "format", choose_format(run, step));
    pack_bool(pack, "strict", run->call->request.strict);
    pack_array(pack, "outputs");
    for (size_t i = 0; i < step->outputs.count; i++) {
        if (values[outputs[i].tensor].is_needed) {
            pack_string(pack, NULL, outputs[i].port);
        }
    }
    pack_end(pack);
    pack_map(pack, "top_k");
    for (size_t i = 0; i < step->outputs.count; i++) {
        if (values[outputs[i].tensor].top_k > 0) {
            pack_int(pack, outputs[i].port, values[outputs[i].tensor].top_k);
        }
    }
    pack_end(pack);
    pack_map(pack, "inputs");
    for (size_t i = 0; i < step->inputs.count; i++) {
        const struct pipeline_binding *input = &step->inputs.items[i];
        const struct tensor_value *value = &values[input->tensor];

        if (value->picture) {
            step_message_forward(message, input->port, value->picture);
        } else {
            opd_tensor tensor = fit_input(run->steps[request->step].triton, member, input->port,
                                          value->tensor, &message->fault);

            step_message_tensor(message, input->port, &tensor);
        }
    }
    pack_end(pack);
}

static opd_status read_reply(struct pipeline_run *run, const struct step_request *request,
                             opd_error *error)
{
    const struct pipeline_bindings *outputs = &run->pipeline->steps[request->step].outputs;
    const struct triton_config *triton = run->steps[request->step].triton;
    const msgpack_object *tensors = unpack_find(&request->unpacked.data, "outputs");
    const msgpack_object *classes = unpack_find(&request->unpacked.data, "classes");

    for (size_t i = 0; i < outputs->count; i++) {
        const struct pipeline_binding *output = &outputs->items[i];
        struct tensor_value *value = (struct tensor_value *)run->values + output->tensor;

        value->classes = unpack_find(classes, output->port);
        if (value->is_needed &&
            unpack_tensor(unpack_find(tensors, output->port), TENSOR_IN_REPLY,
                          run->api->config->max_message_bytes, &value->tensor, error)) {
            return error_prefix(error, "output \"%.100s\": ", output->port);
        }
        if (value->is_needed && triton &&
            triton_ports_give(&triton->ports, output->port, strlen(output->port), &value->tensor,
                              error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

static void write_tensor(const struct pipeline_run *run, const struct port *port,
                         const opd_tensor *tensor, struct pack *pack)
{
    opd_tensor from = with_rank(*tensor, port->rank);
    opd_format format = request_output_format(&run->call->request, from.rank);
    opd_tensor to;
    opd_error error;

    format = format == OPD_FORMAT_ANY ? opd_tensor_format(&from) : format;
    if (opd_tensor_init(&to, NULL, from.dtype, from.rank, from.shape, format, &error)) {
        pack->failed = true;
        return;
    }
    to.data = pack_dense_tensor(pack, port->name, &to);
    pack->failed |= to.data && opd_tensor_bytes(&to) > 0 && !pipeline_reply_copy(run, &to, &from);
}

/* With the ensemble's labels, which may differ from its member's. */
static void write_ranking(const struct port *port, const char *key, const msgpack_object *samples,
                          struct pack *pack)
{
    pack_array(pack, key);
    for (uint32_t sample = 0; unpack_item(samples, sample); sample++) {
        const msgpack_object *ranking = unpack_item(samples, sample);

        pack_array(pack, NULL);
        for (uint32_t i = 0; unpack_item(ranking, i); i++) {
            int64_t index = 0;
            double score = 0;

            (void)unpack_int(unpack_find(unpack_item(ranking, i), "index"), &index);
            (void)unpack_double(unpack_find(unpack_item(ranking, i), "score"), &score);
            pack_map(pack, NULL);
            pack_int(pack, "index", index);
            pack_double(pack, "score", score);
            pack_string(pack, "label",
                        (uint64_t)index < port->label_count ? port->labels[index] : NULL);
            pack_end(pack);
        }
        pack_end(pack);
    }
    pack_end(pack);
}

static void write_results(const struct pipeline_run *run, struct pack *pack)
{
    const struct request *request = &run->call->request;
    const struct port *ports = run->model->interface.outputs;
    const struct tensor_value *results =
        (const struct tensor_value *)run->values + run->pipeline->input_count;

    pack_map(pack, "outputs");
    for (size_t i = 0; i < run->pipeline->output_count; i++) {
        if (results[i].is_result) {
            write_tensor(run, &ports[i], &results[i].tensor, pack);
        }
    }
    pack_end(pack);
    if (request->ranked) {
        pack_map(pack, "classes");
    }
    for (size_t i = 0; i < run->pipeline->output_count; i++) {
        if (results[i].top_k > 0) {
            write_ranking(&ports[i], request->ranked ? ports[i].name : "classes",
                          results[i].classes, pack);
        }
    }
    if (request->ranked) {
        pack_end(pack);
    }
}

const struct pipeline_kind tensor_steps = {begin, write_request, read_reply, write_results};
