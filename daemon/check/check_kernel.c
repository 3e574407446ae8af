/* Every call that a kernel accepts, over all its regions and signatures and both samples, is bound
 * before any runs. Calls share packings wherever the ABI lets them, so each runs after others have
 * used its packing. Each runs twice, at different addresses, and all that on both hosts. */
#include "daemon/check/check_kernel.h"

#include "daemon/base/memory.h"
#include "daemon/check/report.h"
#include "daemon/check/verify.h"
#include "daemon/engine/plan/candidates.h"

#define ORACLE_MAX_FLOPS 1e5 /* the oracle's own kernels are slow, and have no tiles to fill */

struct instance_list {
    opd_offer offer;
    const struct kernel_test *test;
    struct sample *sample; /* that offers are for */
    bool for_baseline;
    struct pool pool;
    struct kernel_instance *instances;
    struct kernel_instance **end;
};

static bool is_excluded(const struct kernel_test *test, const struct kernel_instance *instance)
{
    return instance->failed || (test->trace && test->results[instance->signature].failures > 0);
}

static void accept_offer(opd_offer *offer, const opd_region *region)
{
    struct instance_list *list = (struct instance_list *)offer;

    if (!region_is_valid_for(region, list->sample->graph.nodes[list->test->node])) {
        return;
    }
    const struct node *last = region_last(region);
    size_t inputs = region->input_count;

    if (node_is_empty(last) || inputs + last->base.output_count > MAX_OPERANDS) {
        return;
    }
    for (size_t i = 0; i < list->test->kernel->table.signature_count; i++) {
        struct kernel_instance *instance = must(pool_allocate(&list->pool, 1, sizeof *instance));

        instance->sample = list->sample;
        instance->signature = i;
        instance->output_count = last->base.output_count;
        for (size_t j = 0; j < inputs + instance->output_count; j++) {
            instance->values[j] = j < inputs ? region->inputs[j] : last->base.outputs[j - inputs];
        }
        instance->region = *region;
        instance->region.inputs = instance->values;
        instance->region.nodes = must(
            pool_copy(&list->pool, region->nodes, region->node_count, sizeof region->nodes[0]));
        *list->end = instance;
        list->end = &instance->next;
    }
}

static void collect_offers(struct instance_list *list, struct sample *sample)
{
    const opd_kernel *kernel = &list->test->kernel->table;
    const opd_node *node = &sample->graph.nodes[list->test->node]->base;

    if ((sample->expected == EXPECT_UNKNOWN) != list->for_baseline) {
        return;
    }
    list->sample = sample;
    if (kernel->claim) {
        trace_stage(list->test->trace, "claim", sample);
        kernel->claim(kernel, node, &list->offer);
    } else {
        opd_region region = region_of_node(&node);

        accept_offer(&list->offer, &region);
    }
}

static bool signature_offers(const opd_signature *signature, opd_dtype precision)
{
    uint32_t held = 0;

    for (size_t i = 0; i < signature->input_count; i++) {
        held |= signature->inputs[i].held;
    }
    for (size_t i = 0; i < signature->output_count; i++) {
        held |= signature->outputs[i].held;
    }
    return held & OPD_BIT(precision);
}

bool kernel_offers(const opd_kernel *kernel, opd_dtype precision)
{
    for (size_t i = 0; i < kernel->signature_count; i++) {
        if (signature_offers(&kernel->signatures[i], precision)) {
            return true;
        }
    }
    return false;
}

/* TF32 has the digits of float16, so a device's float32 signatures try it in that round. */
static bool set_precision(const struct kernel_test *test, opd_call *call)
{
    if (test->precision == OPD_FLOAT32 || signature_offers(call->signature, test->precision)) {
        call->precision = test->precision;
        return true;
    }
    call->options = OPD_CALL_TF32;
    return test->kernel->on_device && test->precision == OPD_FLOAT16;
}

static bool is_supported(const struct kernel_test *test, struct kernel_instance *instance,
                         const opd_host *host)
{
    const struct kernel *kernel = test->kernel;
    struct signature_result *result = &test->results[instance->signature];
    opd_call *call = &instance->call;
    opd_estimate estimate;
    opd_error error;

    *call =
        call_new(host, kernel, &kernel->table.signatures[instance->signature], &instance->region);
    if (!set_precision(test, call)) {
        return false;
    }
    /* That is how the planner asks. */
    trace_instance(test, instance, "supports, with a NULL error,");
    (void)call_supports(call, &estimate, NULL);
    trace_instance(test, instance, "supports");
    if (call_supports(call, &estimate, &error)) {
        note_refusal(result, &error);
        return false;
    }
    call->variant = estimate.variant;
    call->inputs = (const opd_tensor *const *)instance->pointers;
    call->input_count = instance->region.input_count;
    call->outputs = instance->pointers + call->input_count;
    call->output_count = instance->output_count;
    if (kernel->on_device) {
        call->input_alignments = instance->alignments;
        call->output_alignments = instance->alignments + call->input_count;
    }
    return !is_oracle(instance) || estimate.flops <= ORACLE_MAX_FLOPS;
}

static bool takes_contiguous(const opd_signature *signature)
{
    bool takes = true;

    for (size_t i = 0; i < signature->input_count + signature->output_count; i++) {
        const opd_operand *operand = i < signature->input_count
                                         ? &signature->inputs[i]
                                         : &signature->outputs[i - signature->input_count];

        takes &= operand->density == OPD_STRIDED || operand->layout == OPD_LAYOUT_CONTIGUOUS ||
                 operand->layout == OPD_LAYOUT_SHARED;
    }
    return takes;
}

static bool shares_packing(const struct kernel_instance *a, const struct kernel_instance *b)
{
    bool same = a->call.variant == b->call.variant && a->call.options == b->call.options &&
                a->region.node_count == b->region.node_count &&
                a->region.input_count == b->region.input_count;

    for (size_t i = 0; same && i < a->region.node_count; i++) {
        same = node_of(a->region.nodes[i])->index == node_of(b->region.nodes[i])->index;
    }
    for (size_t i = 0; same && i < a->region.input_count; i++) {
        same = is_packed(a, i) == is_packed(b, i) &&
               (!is_packed(a, i) || same_contents(contents_of(a, i), contents_of(b, i)));
    }
    return same;
}

/* Spoils the original, so that a pointer into it shows. */
static void move_flat_packing(opd_call *call)
{
    size_t bytes = memory_size(call->packing);
    void *copy = must(memory_allocate(bytes));

    memcpy(copy, call->packing, bytes);
    explicit_bzero(call->packing, bytes);
    memory_free(call->packing);
    call->packing = copy;
}

static opd_status prepare(const struct instance_list *list, struct kernel_instance *instance,
                          opd_error *error)
{
    for (const struct kernel_instance *other = list->instances; other != instance;
         other = other->next) {
        if (other->owns_packing && shares_packing(other, instance)) {
            instance->call.packing = other->call.packing;
            return OPD_OK;
        }
    }
    trace_instance(list->test, instance, "prepare");
    instance_load(instance, true, FILL_NAN);
    opd_status status = call_stage(instance->call.kernel->prepare, &instance->call, error);

    instance_reset(instance);
    instance->owns_packing = !status && instance->call.kernel->prepare;
    if (instance->owns_packing && instance->call.packing && !instance->call.host->driver &&
        (instance->call.kernel->flags & OPD_KERNEL_FLAT)) {
        move_flat_packing(&instance->call);
    }
    return status;
}

static void bind_all(struct instance_list *list, const opd_host *host)
{
    const struct kernel_test *test = list->test;
    uint64_t index = 0;
    opd_error error;

    for (struct kernel_instance *instance = list->instances; instance;
         instance = instance->next, index++) {
        opd_format forced = test->results[instance->signature].forced;

        if (is_excluded(test, instance) || !is_supported(test, instance, host)) {
            continue;
        }
        instance_lay_out(instance, random_fork(test->random, index), forced || list->for_baseline,
                         list->for_baseline ? OPD_FORMAT_NONE : forced);
        instance_reset(instance);
        instance->fault = FAULT_ERROR;
        if (!prepare(list, instance, &error)) {
            trace_instance(test, instance, "bind");
            instance->bound = !call_stage(instance->call.kernel->bind, &instance->call, &error);
        }
        if (!instance->bound) {
            report_failure(test, instance, &error);
        }
    }
}

static void release_all(struct instance_list *list)
{
    for (struct kernel_instance *instance = list->instances; instance; instance = instance->next) {
        if (instance->bound) {
            trace_instance(list->test, instance, "unbind");
            call_unbind(&instance->call);
        }
        instance->bound = false;
    }
    for (struct kernel_instance *instance = list->instances; instance; instance = instance->next) {
        if (instance->owns_packing && instance->call.kernel->release) {
            trace_instance(list->test, instance, "release");
            instance->call.kernel->release(instance->call.host, instance->call.packing);
        }
        instance->owns_packing = false;
    }
}

static void run_all(struct instance_list *list)
{
    const struct kernel_test *test = list->test;
    opd_error error;

    for (int round = 0; round < 2; round++) {
        for (struct kernel_instance *instance = list->instances; instance;
             instance = instance->next) {
            if (instance->bound && !is_excluded(test, instance) &&
                verify_instance(test, instance, instance->call.host == test->hosts[1], round,
                                &error)) {
                report_failure(test, instance, &error);
            }
        }
    }
}

void check_kernel(const struct kernel_test *test)
{
    struct instance_list list = {.offer = {accept_offer}, .test = test, .end = &list.instances};
    int hosts = test->kernel->table.flags & OPD_KERNEL_THREADED ? 2 : 1;

    collect_offers(&list, test->pair[0]);
    collect_offers(&list, test->pair[1]);
    for (int host = 0; host < hosts; host++) {
        bind_all(&list, test->hosts[host]);
        run_all(&list);
        release_all(&list);
    }
    pool_fini(&list.pool);
}

void check_kernel_baseline(const struct kernel_test *test, size_t signature, bool only_contiguous)
{
    struct instance_list list = {
        .offer = {accept_offer}, .test = test, .for_baseline = true, .end = &list.instances};

    if (only_contiguous && !takes_contiguous(&test->kernel->table.signatures[signature])) {
        return;
    }
    collect_offers(&list, test->pair[0]);
    collect_offers(&list, test->pair[1]);
    for (struct kernel_instance *instance = list.instances; instance; instance = instance->next) {
        instance->failed = instance->signature != signature;
    }
    bind_all(&list, test->hosts[0]);
    run_all(&list);
    for (struct kernel_instance *instance = list.instances; instance; instance = instance->next) {
        if (instance->bound && !is_excluded(test, instance)) {
            instance->sample->expected = EXPECT_BASELINE;
            instance->sample->baseline.kernel = test->kernel;
            instance->sample->baseline.signature = signature;
            instance->sample->baseline.result = &test->results[signature];
        }
    }
    release_all(&list);
    pool_fini(&list.pool);
}
