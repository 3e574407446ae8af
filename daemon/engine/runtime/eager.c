#include "daemon/engine/runtime/eager.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/move.h"
#include "daemon/engine/plan/candidates.h"
#include "daemon/engine/plan/choices.h"
#include "daemon/engine/plan/costs.h"
#include "daemon/registry/thread_pool.h"
#include "proto/util/text.h"

/* Less work than this is over before another thread has joined it. */
#define LEAST_SHARED_NS 4000.0

/* An input or an output of the node. */
struct eager_operand {
    struct value seen;   /* by the plugin, for which the node is a graph of its own */
    struct value *value; /* NULL when absent */
    opd_tensor tensor;
};

/* One node being computed. */
struct eager_call {
    struct eager *eager;
    struct node node;
    const opd_node *base;
    struct pool pool;
    struct eager_operand *inputs;
    struct eager_operand *outputs; /* in one array with the inputs, after them */
    opd_tensor **tensors;          /* of both; NULL where absent */
    struct value **made;           /* its references */
    size_t made_count;
    struct eager_step step;
    int64_t start_ns;
    opd_error *error;
};

static const opd_host *host_for(const struct eager *eager, double cost)
{
    const struct run_control *control = thread_pool_control();

    return cost < LEAST_SHARED_NS || (control && control->single_thread) ? &eager->single
                                                                         : eager->host;
}

opd_status eager_checkpoint(opd_error *error)
{
    return thread_pool_checkpoint() ? OPD_OK
                                    : OPD_FAIL(error, OPD_UNAVAILABLE, "the run was cancelled");
}

void eager_move(const struct eager *eager, const opd_tensor *to, const opd_tensor *from)
{
    const opd_host *host = host_for(eager, LEAST_SHARED_NS);
    struct move move;

    move_init(&move, host, to, from);
    move_run(&move, host, to->data, from->data);
}

struct order eager_order(const opd_tensor *tensor)
{
    struct order plain = order_contiguous(tensor->rank);
    struct order last = order_of_format(opd_format_channels_last(tensor->rank), tensor->rank);

    return order_followed(plain, tensor->rank, tensor->shape, tensor->strides) ||
                   !order_followed(last, tensor->rank, tensor->shape, tensor->strides)
               ? plain
               : last;
}

/* ---- Operands ---- */

static opd_status own(struct eager_call *call, struct eager_operand *operand, struct value *value)
{
    if (!value) {
        return call->error->status;
    }
    if (!POOL_APPEND(&call->pool, call->made, call->made_count, value)) {
        heap_release(&call->eager->heap, value);
        return FAIL_NO_MEMORY(call->error);
    }
    operand->value = value;
    operand->tensor = heap_tensor(value);
    return OPD_OK;
}

static opd_status allocate(struct eager_call *call, struct eager_operand *operand,
                           struct order order)
{
    return own(call, operand,
               heap_new_tensor(&call->eager->heap, &operand->seen.base, order, call->error));
}

static opd_status note_conversion(struct eager_call *call, struct eager_operand *input,
                                  opd_tensor *from)
{
    struct run_log *log = call->eager->log;
    struct eager_step step = {
        .node = &call->node,
        .action = ACTION_MOVE,
        .threads = call->eager->host->threads,
        .tensors = (opd_tensor *[]){from, &input->tensor},
        .values = (const opd_value *[]){&input->seen.base, &input->seen.base},
        .input_count = 1,
        .output_count = 1,
    };

    if (call->eager->strict) {
        explain_eager_conversion(&step, call->error);
        error_append(call->error, "; `strict` forbids the conversion");
        return OPD_FORMAT_MISMATCH;
    }
    log->conversions++;
    log->conversion_bytes += opd_tensor_bytes(from);
    opd_status status = run_log_eager(log, &step, call->start_ns, call->error);
    call->start_ns = run_log_clock(log);
    return status;
}

/* Makes a copy of the input if it does not lie as it must. One that only closes gaps, or is of a
 * constant, is no conversion. */
static opd_status provide(struct eager_call *call, struct eager_operand *input, struct need need)
{
    const opd_value *value = &input->seen.base;

    if (need_met(need, value, input->tensor.strides)) {
        return OPD_OK;
    }
    opd_tensor from = input->tensor;
    bool converts = !input->value->constant &&
                    !order_followed(need.order, value->rank, value->shape, from.strides);
    opd_status status = allocate(call, input, need.order);
    if (status) {
        return status;
    }
    eager_move(call->eager, &input->tensor, &from);
    return converts ? note_conversion(call, input, &from) : OPD_OK;
}

static struct need contiguous(const struct eager_operand *operand)
{
    return (struct need){order_contiguous(operand->seen.base.rank), OPD_DENSE};
}

static opd_status set_input(struct eager_call *call, size_t index, struct value *value)
{
    struct eager_operand *input = &call->inputs[index];
    opd_value *seen = &input->seen.base;

    if (value_check_kind(value, VALUE_TENSOR, call->error)) {
        return node_prefix_error(&call->node, call->error);
    }
    *seen = value->base;
    seen->flags &= OPD_VALUE_CONSTANT;
    seen->quantization = NULL;
    seen->consumers = &call->base;
    seen->consumer_count = 1;
    input->value = value;
    input->tensor = heap_tensor(value);
    call->node.inputs[index] = seen;
    call->tensors[index] = &input->tensor;
    if (!node_needs_value(&call->node, index)) {
        return OPD_OK;
    }
    opd_status status = provide(call, input, contiguous(input));
    seen->flags |= OPD_VALUE_CONSTANT;
    seen->data = input->tensor.data;
    input->seen.pinned = true;
    return status;
}

static opd_status set_operands(struct eager_call *call, struct value *const *inputs)
{
    opd_node *node = &call->node.base;
    size_t count = node->input_count + node->output_count;
    const opd_value **values = pool_allocate(&call->pool, count, sizeof *values);
    const opd_value *const *outputs = node->outputs;
    opd_status status = OPD_OK;

    call->tensors = pool_allocate(&call->pool, count, sizeof *call->tensors);
    call->inputs = pool_allocate(&call->pool, count, sizeof *call->inputs);
    if (!values || !call->tensors || !call->inputs) {
        return FAIL_NO_MEMORY(call->error);
    }
    call->outputs = call->inputs + node->input_count;
    node->inputs = call->node.inputs = values;
    node->outputs = values + node->input_count;
    for (size_t i = 0; i < node->output_count; i++) {
        struct eager_operand *output = &call->outputs[i];

        output->seen.base = (opd_value){.name = outputs[i]->name, .flags = OPD_VALUE_OUTPUT};
        node_set_output(&call->node, i, &output->seen);
        call->tensors[node->input_count + i] = &output->tensor;
    }
    for (size_t i = 0; !status && i < node->input_count; i++) {
        status = inputs[i] ? set_input(call, i, inputs[i]) : OPD_OK;
    }
    call->step = (struct eager_step){.node = &call->node,
                                     .action = ACTION_VIEW,
                                     .threads = 1,
                                     .tensors = call->tensors,
                                     .values = values,
                                     .input_count = node->input_count,
                                     .output_count = node->output_count};
    return status;
}

/* That of the largest input with the output's rank, so that a format lasts from node to node. */
static struct order shared_order(const struct eager_call *call)
{
    int rank = call->outputs->seen.base.rank;
    const struct eager_operand *largest = NULL;

    for (const struct eager_operand *input = call->inputs; rank > 3 && input < call->outputs;
         input++) {
        if (input->value && input->tensor.rank == rank &&
            (!largest || value_bytes(&input->seen) > value_bytes(&largest->seen))) {
            largest = input;
        }
    }
    return largest ? eager_order(&largest->tensor) : order_contiguous(rank);
}

/* ---- Views and places ---- */

/* Leaves *done false if the input's strides allow none. */
static opd_status make_views(struct eager_call *call, bool *done)
{
    const struct eager_operand *input = call->inputs;
    int64_t strides[OPD_MAX_RANK];
    opd_status status = OPD_OK;

    canonical_strides(&input->seen.base, input->tensor.strides, strides);
    *done = true;
    for (size_t i = 0; !status && *done && i < call->node.base.output_count; i++) {
        struct eager_operand *output = &call->outputs[i];
        opd_tensor view = value_tensor(&output->seen, input->tensor.data);
        int64_t offset = 0;

        *done = call->node.declaration->table.view(call->base, i, strides, view.strides, &offset);
        if (*done && value_bytes(&output->seen) > 0) {
            view.data = (char *)view.data + offset * (int64_t)opd_dtype_size(view.dtype);
        }
        if (*done) {
            status = own(call, output,
                         heap_new_view(&call->eager->heap, output->seen.base.name, &view,
                                       input->value, call->error));
        }
    }
    return status;
}

static opd_status place_inputs(struct eager_call *call)
{
    struct eager_operand *output = call->outputs;
    const opd_value *whole = &output->seen.base;
    struct order order = shared_order(call);
    int64_t strides[OPD_MAX_RANK];
    bool shares = false;

    /* A loop that appends to a tensor would otherwise copy all of it each time. */
    order_strides(order, whole->rank, whole->shape, strides);
    bool leads = place_offset(&call->node, 0, strides) == 0 &&
                 need_met((struct need){order, OPD_DENSE}, &call->inputs->seen.base, strides);
    opd_status status = leads ? own(call, output,
                                    heap_extend(&call->eager->heap, whole, order,
                                                call->inputs->value, &shares, call->error))
                              : allocate(call, output, order);

    for (size_t i = shares; !status && i < call->node.base.input_count; i++) {
        opd_tensor to = call->inputs[i].tensor;

        if (call->inputs[i].value && value_bytes(&call->inputs[i].seen) > 0) {
            memcpy(to.strides, output->tensor.strides, sizeof to.strides);
            to.data = (char *)output->tensor.data +
                      place_offset(&call->node, i, to.strides) * (int64_t)opd_dtype_size(to.dtype);
            eager_move(call->eager, &to, &call->inputs[i].tensor);
        }
    }
    call->step.action = ACTION_PLACE;
    return status;
}

/* ---- Kernels ---- */

static struct need input_need(const struct candidate *candidate, struct order order, size_t index)
{
    bool packed = signature_input(candidate->signature, index)->flags & OPD_OPERAND_PACKED;
    struct need need = candidate_need(candidate, order, index, false);

    need.density = packed ? OPD_DENSE : need.density;
    return need;
}

/* A kernel that claims the node lists its inputs in an order of its own. */
static struct eager_operand *operand_of(const opd_value *seen)
{
    return (struct eager_operand *)seen;
}

static double total_cost(const struct candidate *candidate, struct order order)
{
    double cost = candidate->cost;

    for (size_t i = 0; i < candidate->region->input_count; i++) {
        const struct eager_operand *input = operand_of(candidate->region->inputs[i]);

        if (input &&
            !need_met(input_need(candidate, order, i), &input->seen.base, input->tensor.strides)) {
            cost += conversion_cost(&input->seen);
        }
    }
    return cost;
}

static opd_status choose(struct eager_call *call, struct order order, const struct candidate **best)
{
    const struct eager *eager = call->eager;
    struct candidate *list;
    double least = 0;

    *best = NULL;
    if (candidates_find(eager->host, &call->node, &eager->policy, NULL, &call->pool, &list,
                        call->error)) {
        return call->error->status;
    }
    for (const struct candidate *candidate = list; candidate; candidate = candidate->next) {
        if (candidate->action != ACTION_KERNEL) {
            continue;
        }
        double cost = list->next ? total_cost(candidate, order) : 0;
        if (!*best || cost < least) {
            *best = candidate;
            least = cost;
        }
    }
    return OPD_OK;
}

/* Whether output 0, in this order, can take the memory of the region's first input. */
static bool overwrites_input(const struct eager_call *call, const struct candidate *candidate,
                             struct order order)
{
    const struct eager_operand *input = operand_of(candidate->region->inputs[0]);
    const opd_value *output = &call->outputs->seen.base;
    int64_t strides[OPD_MAX_RANK];

    if (!input || input->value != call->eager->expiring || !heap_is_unshared(input->value) ||
        !(signature_input(candidate->signature, 0)->flags & OPD_OPERAND_IN_PLACE) ||
        input->tensor.dtype != output->dtype || input->tensor.rank != output->rank) {
        return false;
    }
    size_t bytes = (size_t)output->rank * sizeof *strides;

    order_strides(order, output->rank, output->shape, strides);
    return memcmp(input->tensor.shape, output->shape, bytes) == 0 &&
           memcmp(input->tensor.strides, strides, bytes) == 0;
}

static opd_status lay_out(struct eager_call *call, const struct candidate *candidate,
                          struct order order, opd_call *arguments)
{
    size_t count = candidate->region->input_count;
    const opd_tensor **pointers = pool_allocate(&call->pool, count, sizeof *pointers);
    opd_tensor *tensors = pool_allocate(&call->pool, count, sizeof *tensors);
    opd_status status = pointers && tensors ? OPD_OK : FAIL_NO_MEMORY(call->error);

    for (size_t i = 0; !status && i < count; i++) {
        struct eager_operand *input = operand_of(candidate->region->inputs[i]);

        if (input) {
            struct need need = input_need(candidate, order, i);

            status = provide(call, input, need);
            tensors[i] = input->tensor;
            need_regular_strides(need, &input->seen.base, tensors[i].strides);
            pointers[i] = &tensors[i];
        }
    }
    for (size_t i = 0; !status && i < call->node.base.output_count; i++) {
        struct order own_order = candidate_need(candidate, order, i, true).order;

        status = i == 0 && count > 0 && overwrites_input(call, candidate, own_order)
                     ? own(call, call->outputs, value_retain(call->eager->expiring))
                     : allocate(call, &call->outputs[i], own_order);
    }
    arguments->inputs = pointers;
    arguments->input_count = count;
    arguments->outputs = call->tensors + call->node.base.input_count;
    arguments->output_count = call->node.base.output_count;
    return status;
}

static opd_status run_kernel(struct eager_call *call, const struct candidate *candidate,
                             struct order order)
{
    const struct eager *eager = call->eager;
    opd_call arguments =
        candidate_call(host_for(eager, candidate->cost), &eager->policy, candidate);
    struct run_control *control = thread_pool_control();
    opd_status status = lay_out(call, candidate, order, &arguments);

    if (status) {
        return status;
    }
    if (control) {
        control->in_pieces = true;
    }
    status = call_once(&arguments, call->error);
    if (control) {
        control->in_pieces = false;
    }
    call->step.action = ACTION_KERNEL;
    call->step.kernel = candidate->kernel;
    if (arguments.host == eager->host && (candidate->kernel->table.flags & OPD_KERNEL_THREADED)) {
        call->step.threads = eager->host->threads;
    }
    call->step.flops = candidate->estimate.flops;
    if (!status && (call->node.declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT)) {
        status = call_check_bounds(&arguments, call->error);
        for (size_t i = 0; !status && i < arguments.output_count; i++) {
            heap_shrink(call->outputs[i].value, call->outputs[i].tensor.shape);
        }
    }
    return status;
}

/* ---- One node ---- */

static opd_status compute(struct eager_call *call)
{
    const opd_operator *table = &call->node.declaration->table;
    const struct candidate *best;
    opd_status status = OPD_OK;
    bool done = node_is_empty(&call->node);

    for (size_t i = 0; !status && done && i < call->node.base.output_count; i++) {
        status = allocate(call, &call->outputs[i], contiguous(&call->outputs[i]).order);
    }
    if (!done && table->view) {
        status = make_views(call, &done);
    }
    if (status || done || table->place) {
        return status || done ? status : place_inputs(call);
    }
    struct order order = shared_order(call);
    status = choose(call, order, &best);
    if (status || best) {
        return status ? status : run_kernel(call, best, order);
    }
    if (table->view) {
        status = provide(call, call->inputs, contiguous(call->inputs));
        status = status ? status : make_views(call, &done);
    }
    if (status || done) {
        return status;
    }
    opd_error_set(call->error, OPD_UNSUPPORTED, "no kernel takes it");
    candidates_explain(call->eager->host, &call->node, &call->eager->policy, call->error);
    return node_prefix_error(&call->node, call->error);
}

static opd_status apply(struct value_backend *backend, const struct node *node,
                        struct value *const *inputs, struct value **outputs, opd_error *error)
{
    struct eager *eager = (struct eager *)backend;
    struct eager_call call = {.eager = eager,
                              .node = *node,
                              .pool = {.next = eager->scratch, .room = sizeof eager->scratch},
                              .start_ns = run_log_clock(eager->log),
                              .error = error};

    call.base = &call.node.base;
    opd_status status = set_operands(&call, inputs);
    status = status ? status : node_infer(&call.node, error);
    status = status ? status : compute(&call);
    status = status ? status : run_log_eager(eager->log, &call.step, call.start_ns, error);
    for (size_t i = 0; !status && i < node->base.output_count; i++) {
        outputs[i] = value_retain(call.outputs[i].value);
    }
    for (size_t i = 0; i < call.made_count; i++) {
        heap_release(&eager->heap, call.made[i]);
    }
    memset(eager->scratch, 0, sizeof eager->scratch - (call.pool.blocks ? 0 : call.pool.room));
    pool_fini(&call.pool);
    return status;
}

static struct value *new_tensor(struct value_backend *backend, const char *name,
                                const opd_tensor *elements, opd_error *error)
{
    opd_value like = {.name = name, .dtype = elements->dtype, .rank = elements->rank};

    memcpy(like.shape, elements->shape, sizeof like.shape);
    struct value *value = heap_new_tensor(&((struct eager *)backend)->heap, &like,
                                          order_contiguous(like.rank), error);
    if (value) {
        memcpy(heap_tensor(value).data, elements->data, value_bytes(value));
    }
    return value;
}

static struct value *new_sequence(struct value_backend *backend, const char *name, size_t count,
                                  opd_error *error)
{
    return heap_new_sequence(&((struct eager *)backend)->heap, name, count, error);
}

static opd_status read_elements(struct value *value, opd_tensor *tensor, opd_error *error)
{
    (void)error;
    *tensor = heap_tensor(value);
    return OPD_OK;
}

static void release(struct value_backend *backend, struct value *value)
{
    heap_release(&((struct eager *)backend)->heap, value);
}

void eager_init(struct eager *eager, const struct registry *registry, struct policy policy,
                size_t max_bytes, struct run_log *log, bool strict)
{
    *eager = (struct eager){
        .backend = {registry, apply, new_tensor, new_sequence, read_elements, release},
        .heap.limit = max_bytes,
        .host = registry->host,
        .single = host_without_pool(registry->host),
        .policy = {.plugin = policy.device ? NULL : policy.plugin,
                   .excluded = policy.excluded | OPD_KERNEL_PTHREADPOOL},
        .log = log,
        .strict = strict,
    };
}
