#include "daemon/engine/plan/explain.h"

#include <string.h>

#include <opd/tensor.h>

#include "daemon/engine/plan/candidates.h"
#include "daemon/engine/plan/conversion_cause.h"
#include "proto/util/text.h"

/* A tensor as one step sees it. */
struct tensor_info {
    const opd_value *value;
    size_t id;
    opd_dtype dtype;
    bool on_device;
    int64_t strides[OPD_MAX_RANK];
    const char *format;
    bool pitched;
};

/* A format that the order names comes first, which settles N1HW and its like. */
static void name_layout(struct tensor_info *info, struct order order)
{
    const opd_value *value = info->value;
    const opd_format formats[] = {OPD_CONTIGUOUS, opd_format_channels_last(value->rank),
                                  OPD_COLUMN_MAJOR};

    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < 3; i++) {
            struct need need = {order_of_format(formats[i], value->rank),
                                round < 2 ? OPD_DENSE : OPD_PITCHED};

            if (formats[i] && (round % 2 || order_equal(need.order, order)) &&
                need_met(need, value, info->strides)) {
                need_regular_strides(need, value, info->strides);
                info->format = opd_format_name(formats[i]);
                info->pitched = need.density == OPD_PITCHED;
                return;
            }
        }
    }
    struct need dense = {order_of_strides(value->rank, value->shape, info->strides, order),
                         OPD_DENSE};
    info->format = need_met(dense, value, info->strides) ? "permuted" : "strided";
}

static struct tensor_info describe_operand(const struct plan_operand *operand)
{
    const struct plan_slot *slot = operand->slot;
    struct tensor_info info = {&slot->value->base, slot->id, slot->dtype,
                               .on_device = slot->storage & STORAGE_DEVICE};

    memcpy(info.strides, slot->strides, sizeof info.strides);
    name_layout(&info, operand->need.density == OPD_STRIDED ? slot->order : operand->need.order);
    return info;
}

static struct tensor_info describe_dense(const struct value *value, size_t id, struct order order)
{
    struct tensor_info info = {.value = &value->base, .id = id, .dtype = value->base.dtype};

    order_strides(order, value->base.rank, value->base.shape, info.strides);
    name_layout(&info, order);
    return info;
}

/* Whether it is a step of the host's making that a user should know of. */
static bool is_copy(const struct step *step)
{
    if (step->action == ACTION_GATHER || step->action == ACTION_SCATTER) {
        const struct plan_slot *slot = (step->input_count ? step->inputs : step->outputs)->slot;

        return step->conversion || slot->storage != STORAGE_PLAIN;
    }
    return !step->candidate.region;
}

/* Any other edge is not shown, so its tensor goes by the number of its slot. */
static struct tensor_info describe_input(const struct plan *plan, size_t port)
{
    size_t id = plan->slot_count + port;

    for (size_t i = 0; i < plan->gather_count; i++) {
        if (plan->steps[i]->port == port && !is_copy(plan->steps[i])) {
            id = plan->steps[i]->outputs->slot->id;
        }
    }
    return describe_dense(plan->graph.inputs[port], id, plan->problem.input_orders[port]);
}

static struct tensor_info describe_output(const struct plan *plan, size_t port)
{
    const struct step *step = plan->steps[plan_scatter_index(plan, port)];
    const struct value *value = plan->graph.outputs[port];
    size_t id =
        is_copy(step) ? plan->slot_count + plan->graph.input_count + port : step->inputs->slot->id;

    return describe_dense(value, id, order_of_format(step->format, value->base.rank));
}

/* Returns false past the end, and leaves info->value NULL for an operand that is not shown. */
static bool describe(const struct plan *plan, const struct step *step, bool outputs, size_t index,
                     struct tensor_info *info)
{
    if (step->action == (outputs ? ACTION_SCATTER : ACTION_GATHER)) {
        *info = outputs ? describe_output(plan, step->port) : describe_input(plan, step->port);
        return index == 0;
    }
    if (index >= (outputs ? step->output_count : step->input_count)) {
        return false;
    }
    const struct plan_operand *operand = outputs ? &step->outputs[index] : &step->inputs[index];
    bool shown = operand->slot && (is_copy(step) || !operand->slot->value->constant);
    *info = shown ? describe_operand(operand) : (struct tensor_info){0};
    return true;
}

/* Why the host makes a copy. */
struct cause {
    const struct node *node; /* NULL if there is none */
    bool for_reply;          /* the request asks for the format, and the node does not give it */
};

static struct cause find_cause(const struct plan *plan, const struct step *copy)
{
    const struct step *reader = copy->conversion ? conversion_consumer(plan, copy) : NULL;
    const struct step *step = reader ? reader : copy;
    bool for_reply = step->action == ACTION_SCATTER;
    const struct step *writer =
        for_reply && copy->conversion ? conversion_producer(plan, copy) : NULL;

    return (struct cause){writer ? writer->node : step->node, for_reply};
}

void explain_conversion(const struct plan *plan, const struct step *step, opd_error *error)
{
    struct tensor_info from = {0};
    struct tensor_info to = {0};

    if (!describe(plan, step, false, 0, &from) || !describe(plan, step, true, 0, &to) ||
        !from.value || !to.value) {
        opd_error_set(error, OPD_FORMAT_MISMATCH, "a conversion is needed");
        return;
    }
    struct cause cause = find_cause(plan, step);
    opd_error_set(error, OPD_FORMAT_MISMATCH, "%s \"%.200s\" %s is %s%s (strides %s), and %s %s",
                  step->action == ACTION_GATHER    ? "input"
                  : step->action == ACTION_SCATTER ? "output"
                                                   : "tensor",
                  from.value->name, list_text(from.value->rank, from.value->shape).text,
                  from.format, from.pitched ? " with gaps" : "",
                  list_text(from.value->rank, from.strides).text,
                  cause.for_reply ? "the request asks for" : "this operator needs", to.format);

    /* A kernel that reads one format and writes another loses it with no conversion before. */
    const struct step *writer = cause.for_reply ? NULL : conversion_producer(plan, step);
    if (writer) {
        error_append(error, ", which %s \"%.200s\" does not give", writer->node->base.op,
                     writer->node->base.name);
    }
    if (cause.node) {
        (void)node_prefix_error(cause.node, error);
    }
}

/* The name of the plan's device, or "cpu". */
static const char *explain_device(const struct plan *plan, bool on_device)
{
    return on_device ? plan->problem.policy.device->name : "cpu";
}

static void pack_info(const struct tensor_info *info, const char *device, struct pack *pack)
{
    pack_map(pack, NULL);
    pack_int(pack, "id", (int64_t)info->id);
    pack_string(pack, "name", info->value->name);
    pack_string(pack, "dtype", opd_dtype_name(info->dtype));
    pack_string(pack, "device", device);
    pack_ints(pack, "shape", (size_t)info->value->rank, info->value->shape);
    pack_ints(pack, "strides", (size_t)info->value->rank, info->strides);
    pack_string(pack, "format", info->format);
    pack_bool(pack, "pitched", info->pitched);
    pack_end(pack);
}

static void pack_operands(const struct plan *plan, const struct step *step, bool outputs,
                          struct pack *pack)
{
    struct tensor_info info;

    pack_array(pack, outputs ? "formats_out" : "formats_in");
    for (size_t i = 0; describe(plan, step, outputs, i, &info); i++) {
        if (info.value) {
            pack_string(pack, NULL, info.format);
        }
    }
    pack_end(pack);
    pack_array(pack, outputs ? "outputs" : "inputs");
    for (size_t i = 0; describe(plan, step, outputs, i, &info); i++) {
        if (info.value) {
            pack_info(&info, explain_device(plan, info.on_device), pack);
        }
    }
    pack_end(pack);
}

static void pack_nodes(const opd_region *region, struct pack *pack)
{
    for (int ops = 0; ops < 2; ops++) {
        pack_array(pack, ops ? "ops" : "nodes");
        for (size_t i = 0; region && i < region->node_count; i++) {
            pack_string(pack, NULL, ops ? region->nodes[i]->op : region->nodes[i]->name);
        }
        pack_end(pack);
    }
}

/* What the step reads and writes, weights included. */
static size_t step_bytes(const struct step *step)
{
    size_t bytes = 0;

    if (is_copy(step)) {
        return slot_bytes((step->output_count ? step->outputs : step->inputs)->slot);
    }
    for (size_t i = 0; step->action == ACTION_PLACE && i < step->input_count; i++) {
        bytes += step_has_in_place(step, i) ? 0 : 2 * slot_bytes(step->inputs[i].slot);
    }
    for (size_t i = 0; step->action == ACTION_KERNEL && i < step->input_count; i++) {
        const struct plan_slot *slot = step->inputs[i].slot;
        bool integers =
            slot && operand_takes_integers(signature_input(step->candidate.signature, i),
                                           &slot->value->base);

        bytes += slot ? slot_bytes(slot) / (integers ? sizeof(float) : 1) : 0;
    }
    for (size_t i = 0; step->action == ACTION_KERNEL && i < step->output_count; i++) {
        bytes += slot_bytes(step->outputs[i].slot);
    }
    return bytes;
}

static const char *copy_name(const struct step *step)
{
    const struct plan_slot *from = step->input_count ? step->inputs->slot : NULL;
    const struct plan_slot *to = step->output_count ? step->outputs->slot : NULL;
    unsigned start = from ? from->storage : STORAGE_PLAIN;
    unsigned changes = start ^ (to ? to->storage : STORAGE_PLAIN);

    if (step->conversion) {
        return "Convert";
    }
    if (changes & STORAGE_DEVICE) {
        return start & STORAGE_DEVICE ? "Download" : "Upload";
    }
    return changes ? "Cast" : "Copy";
}

static const char *kernel_name(const struct step *step)
{
    static const char *const names[] = {[ACTION_VIEW] = "view",
                                        [ACTION_MOVE] = "convert",
                                        [ACTION_TRANSFER] = "transfer",
                                        [ACTION_GATHER] = "gather",
                                        [ACTION_SCATTER] = "scatter"};

    if (step->action == ACTION_PLACE) {
        return step_bytes(step) > 0 ? "copy" : "in_place";
    }
    return step->candidate.kernel ? step->candidate.kernel->table.name : names[step->action];
}

static bool is_quantized(const struct step *step)
{
    return step->candidate.kernel && kernel_is_quantized(&step->candidate.kernel->table);
}

/* Why a layer that the file has quantised runs in float32. */
static const char *find_float_reason(const struct plan *plan, const struct step *step,
                                     opd_error *text)
{
    const struct node *input = node_of(step->node->inputs[0]->producer);

    if (!node_has_op(input, "DequantizeLinear")) {
        return "in float32, since its input is not quantised";
    }
    opd_error_set(text, OPD_OK, "in float32, since no integer kernel takes it");
    if (candidates_explain_quantized(plan->problem.host, step->node, &plan->problem.policy, text)) {
        return "in float32, which costs less here than integers";
    }
    return text->message;
}

/* A node on its operator's own kernel gets the refusals of the others, and so does one that a
 * device leaves to the host. */
static const char *find_reason(const struct plan *plan, const struct step *step, opd_error *text)
{
    const struct kernel *kernel = step->candidate.kernel;
    const struct policy *policy = &plan->problem.policy;
    bool left = policy->device && !policy->plugin && !step->on_device;

    if (step->conversion) {
        explain_conversion(plan, step, text);
        return text->message;
    }
    if (kernel && !policy->device && !is_quantized(step) && node_in(step->node, 1) &&
        step->node->inputs[1]->quantization && step->node->inputs[1]->rank > 1 &&
        kernel->table.prepare) {
        return find_float_reason(plan, step, text);
    }
    if (!kernel || (!left && kernel->plugin != step->node->declaration->plugin)) {
        return NULL;
    }
    const struct kernel *other = step->node->declaration->family->kernels;
    while (other && !(other->on_device && other->usable)) {
        other = other->next;
    }
    text->message[0] = '\0';
    if (left && !other) {
        error_append(text, "; %s has no kernel for it", policy->device->name);
    }
    candidates_explain(plan->problem.host, step->node, policy, text);
    return text->message[0] ? text->message + sizeof "; " - 1 : NULL;
}

static void pack_cause(const struct node *cause, struct pack *pack)
{
    pack_map(pack, "forced_by");
    pack_string(pack, "op", cause->base.op);
    pack_string(pack, "node", cause->base.name);
    pack_end(pack);
}

static void pack_step(const struct plan *plan, const struct step *step, int64_t calls,
                      struct pack *pack)
{
    const struct kernel *kernel = step->candidate.kernel;
    const char *plugin = is_copy(step) ? "host"
                         : kernel      ? kernel->plugin->table.name
                                       : step->node->declaration->plugin->table.name;
    bool threaded = !step->on_device &&
                    (kernel ? kernel->table.flags & OPD_KERNEL_THREADED : step_bytes(step) > 0);
    opd_error reason;

    pack_string(pack, "op", is_copy(step) ? copy_name(step) : step->node->base.op);
    pack_nodes(step->candidate.region, pack);
    pack_string(pack, "kernel", kernel_name(step));
    pack_string(pack, "plugin", plugin);
    pack_string(pack, "device", explain_device(plan, step->on_device));
    pack_int(pack, "threads", threaded ? plan->problem.host->threads : 1);
    pack_operands(plan, step, false, pack);
    pack_operands(plan, step, true, pack);
    pack_bool(pack, "conversion", step->conversion);
    pack_bool(pack, "quantized", is_quantized(step));
    pack_string(pack, "reason", find_reason(plan, step, &reason));
    pack_double(pack, "flops", step->candidate.estimate.flops * (double)calls);
    pack_int(pack, "bytes", (int64_t)step_bytes(step) * calls);
    const struct node *cause = is_copy(step) ? find_cause(plan, step).node : NULL;
    if (cause) {
        pack_cause(cause, pack);
    }
}

static void pack_timing(const struct timing *timing, size_t index, struct pack *pack)
{
    if (timing->times) {
        pack_double(pack, "start_us",
                    (double)(timing->times[index].start_ns - timing->origin_ns) / 1e3);
        pack_double(pack, "time_us", (double)timing->times[index].time_ns / 1e3);
    }
    pack_int(pack, "calls", timing->calls);
    pack_bool(pack, "later", timing->later);
}

void explain_steps(const struct plan *plan, const struct timing *timing, struct pack *pack)
{
    for (size_t i = 0; i < plan->step_count; i++) {
        const struct step *step = plan->steps[i];

        if (!is_copy(step) && !step->candidate.region) {
            continue;
        }
        pack_map(pack, NULL);
        pack_step(plan, step, timing->calls, pack);
        pack_timing(timing, i, pack);
        pack_end(pack);
    }
}

void explain_plan(const struct plan *plan, struct pack *pack)
{
    pack_int(pack, "arena_bytes", (int64_t)plan->bytes.host);
    pack_int(pack, "device_arena_bytes", (int64_t)plan->bytes.device);
    pack_string(pack, "device", explain_device(plan, plan->uses_device));
    pack_string(pack, "precision", opd_dtype_name(plan->precision));
    pack_int(pack, "plan_us", plan->plan_ns / 1000);
    pack_int(pack, "threads", plan->problem.host->threads);
    for (int outputs = 0; outputs < 2; outputs++) {
        pack_array(pack, outputs ? "outputs" : "inputs");
        for (size_t i = 0; i < (outputs ? plan->graph.output_count : plan->graph.input_count);
             i++) {
            struct tensor_info info = outputs ? describe_output(plan, i) : describe_input(plan, i);

            pack_info(&info, explain_device(plan, info.on_device), pack);
        }
        pack_end(pack);
    }
}

/* ---- Steps without a plan ---- */

static struct tensor_info describe_eager(const struct eager_step *step, size_t index)
{
    const opd_tensor *tensor = step->tensors[index];
    struct tensor_info info = {.value = step->values[index], .id = index, .dtype = tensor->dtype};

    memcpy(info.strides, tensor->strides, sizeof info.strides);
    name_layout(&info, order_contiguous(tensor->rank));
    return info;
}

void explain_eager_conversion(const struct eager_step *step, opd_error *error)
{
    struct tensor_info from = describe_eager(step, 0);

    opd_error_set(error, OPD_FORMAT_MISMATCH,
                  "tensor \"%.200s\" %s is %s (strides %s), and this operator needs %s",
                  from.value->name, list_text(from.value->rank, from.value->shape).text,
                  from.format, list_text(from.value->rank, from.strides).text,
                  describe_eager(step, 1).format);
    (void)node_prefix_error(step->node, error);
}

static void pack_eager_operands(const struct eager_step *step, bool outputs, struct pack *pack)
{
    static const char *const keys[2][2] = {{"formats_in", "inputs"}, {"formats_out", "outputs"}};
    size_t first = outputs ? step->input_count : 0;
    size_t end = step->input_count + (outputs ? step->output_count : 0);

    for (int in_full = 0; in_full < 2; in_full++) {
        pack_array(pack, keys[outputs][in_full]);
        for (size_t i = first; i < end; i++) {
            if (!step->values[i] || (step->values[i]->flags & OPD_VALUE_CONSTANT)) {
                continue;
            }
            struct tensor_info info = describe_eager(step, i);
            if (in_full) {
                pack_info(&info, "cpu", pack);
            } else {
                pack_string(pack, NULL, info.format);
            }
        }
        pack_end(pack);
    }
}

void explain_eager_step(const struct eager_step *step, const struct timing *timing,
                        struct pack *pack)
{
    static const char *const names[] = {
        [ACTION_VIEW] = "view", [ACTION_PLACE] = "copy", [ACTION_MOVE] = "convert"};
    const struct kernel *kernel = step->kernel;
    const struct plugin *plugin = kernel ? kernel->plugin : step->node->declaration->plugin;
    const opd_node *node = &step->node->base;
    bool converts = step->action == ACTION_MOVE;
    opd_error reason;

    pack_map(pack, NULL);
    pack_string(pack, "op", converts ? "Convert" : node->op);
    pack_nodes(&(opd_region){.nodes = &node, .node_count = !converts}, pack);
    pack_string(pack, "kernel", kernel ? kernel->table.name : names[step->action]);
    pack_string(pack, "plugin", converts ? "host" : plugin->table.name);
    pack_string(pack, "device", "cpu");
    pack_int(pack, "threads", step->threads);
    pack_eager_operands(step, false, pack);
    pack_eager_operands(step, true, pack);
    pack_bool(pack, "conversion", converts);
    pack_bool(pack, "quantized", kernel && kernel_is_quantized(&kernel->table));
    if (converts) {
        explain_eager_conversion(step, &reason);
        pack_cause(step->node, pack);
    }
    pack_string(pack, "reason", converts ? reason.message : NULL);
    pack_double(pack, "flops", step->flops);
    pack_int(pack, "bytes", (int64_t)step->bytes);
    pack_timing(timing, 0, pack);
    pack_end(pack);
}
