/* Every call that a kernel accepts, over all its regions and signatures and both twins, is bound
 * before any runs. Calls share packings wherever the ABI lets them, so each runs after others have
 * used its packing. Each runs twice, at different addresses, and all that on both hosts. */
#include "daemon/trial/trial.h"

#include "daemon/engine/plan/candidates.h"
#include "daemon/trial/attempt.h"

#define ORACLE_MAX_FLOPS 1e5 /* the oracle's own kernels are slow, and have no tiles to fill */

struct session {
    opd_offer offer;
    const struct trial *trial;
    struct sample *sample; /* that offers are for */
    bool settling;
    struct pool pool;
    struct attempt *attempts;
    struct attempt **end;
};

static bool is_out(const struct trial *trial, const struct attempt *attempt)
{
    return attempt->failed || (trial->scene && trial->tallies[attempt->signature].failures > 0);
}

static void take(opd_offer *offer, const opd_region *region)
{
    struct session *session = (struct session *)offer;

    if (!region_is_valid(region, session->sample->graph.nodes[session->trial->node])) {
        return;
    }
    const struct node *last = region_last(region);
    size_t inputs = region->input_count;

    if (node_is_empty(last) || inputs + last->base.output_count > MAX_OPERANDS) {
        return;
    }
    for (size_t i = 0; i < session->trial->kernel->table.signature_count; i++) {
        struct attempt *attempt = must(pool_allocate(&session->pool, 1, sizeof *attempt));

        attempt->sample = session->sample;
        attempt->signature = i;
        attempt->output_count = last->base.output_count;
        for (size_t j = 0; j < inputs + attempt->output_count; j++) {
            attempt->values[j] = j < inputs ? region->inputs[j] : last->base.outputs[j - inputs];
        }
        attempt->region = *region;
        attempt->region.inputs = attempt->values;
        attempt->region.nodes = must(
            pool_copy(&session->pool, region->nodes, region->node_count, sizeof region->nodes[0]));
        *session->end = attempt;
        session->end = &attempt->next;
    }
}

static void collect_offers(struct session *session, struct sample *sample)
{
    const opd_kernel *kernel = &session->trial->kernel->table;
    const opd_node *node = &sample->graph.nodes[session->trial->node]->base;

    if ((sample->truth == TRUTH_UNKNOWN) != session->settling) {
        return;
    }
    session->sample = sample;
    if (kernel->claim) {
        scene_enter(session->trial->scene, "claim", sample);
        kernel->claim(kernel, node, &session->offer);
    } else {
        opd_region region = region_of_node(&node);

        take(&session->offer, &region);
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
static bool set_precision(const struct trial *trial, opd_call *call)
{
    if (trial->precision == OPD_FLOAT32 || signature_offers(call->signature, trial->precision)) {
        call->precision = trial->precision;
        return true;
    }
    call->options = OPD_CALL_TF32;
    return trial->kernel->on_device && trial->precision == OPD_FLOAT16;
}

static bool ask(const struct trial *trial, struct attempt *attempt, const opd_host *host)
{
    const struct kernel *kernel = trial->kernel;
    struct tally *tally = &trial->tallies[attempt->signature];
    opd_call *call = &attempt->call;
    opd_estimate estimate;
    opd_error error;

    *call = call_new(host, kernel, &kernel->table.signatures[attempt->signature], &attempt->region);
    if (!set_precision(trial, call)) {
        return false;
    }
    /* That is how the planner asks. */
    attempt_enter(trial, attempt, "supports, with a NULL error,");
    (void)call_supports(call, &estimate, NULL);
    attempt_enter(trial, attempt, "supports");
    if (call_supports(call, &estimate, &error)) {
        note_refusal(tally, &error);
        return false;
    }
    call->variant = estimate.variant;
    call->inputs = (const opd_tensor *const *)attempt->pointers;
    call->input_count = attempt->region.input_count;
    call->outputs = attempt->pointers + call->input_count;
    call->output_count = attempt->output_count;
    if (kernel->on_device) {
        call->input_alignments = attempt->alignments;
        call->output_alignments = attempt->alignments + call->input_count;
    }
    return !is_oracle(attempt) || estimate.flops <= ORACLE_MAX_FLOPS;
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

static bool shares_packing(const struct attempt *a, const struct attempt *b)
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

static opd_status prepare(const struct session *session, struct attempt *attempt, opd_error *error)
{
    for (const struct attempt *other = session->attempts; other != attempt; other = other->next) {
        if (other->owns_packing && shares_packing(other, attempt)) {
            attempt->call.packing = other->call.packing;
            return OPD_OK;
        }
    }
    attempt_enter(session->trial, attempt, "prepare");
    attempt_load(attempt, true, FILL_NAN);
    opd_status status = call_stage(attempt->call.kernel->prepare, &attempt->call, error);

    attempt_reset(attempt);
    attempt->owns_packing = !status && attempt->call.kernel->prepare;
    return status;
}

static void bind_all(struct session *session, const opd_host *host)
{
    const struct trial *trial = session->trial;
    uint64_t index = 0;
    opd_error error;

    for (struct attempt *attempt = session->attempts; attempt; attempt = attempt->next, index++) {
        opd_format forced = trial->tallies[attempt->signature].forced;

        if (is_out(trial, attempt) || !ask(trial, attempt, host)) {
            continue;
        }
        attempt_lay_out(attempt, random_fork(trial->random, index), forced || session->settling,
                        session->settling ? OPD_FORMAT_NONE : forced);
        attempt_reset(attempt);
        attempt->fault = FAULT_ERROR;
        if (!prepare(session, attempt, &error)) {
            attempt_enter(trial, attempt, "bind");
            attempt->bound = !call_stage(attempt->call.kernel->bind, &attempt->call, &error);
        }
        if (!attempt->bound) {
            attempt_report(trial, attempt, &error);
        }
    }
}

static void release_all(struct session *session)
{
    for (struct attempt *attempt = session->attempts; attempt; attempt = attempt->next) {
        if (attempt->bound) {
            attempt_enter(session->trial, attempt, "unbind");
            call_unbind(&attempt->call);
        }
        attempt->bound = false;
    }
    for (struct attempt *attempt = session->attempts; attempt; attempt = attempt->next) {
        if (attempt->owns_packing && attempt->call.kernel->release) {
            attempt_enter(session->trial, attempt, "release");
            attempt->call.kernel->release(attempt->call.host, attempt->call.packing);
        }
        attempt->owns_packing = false;
    }
}

static void run_all(struct session *session)
{
    const struct trial *trial = session->trial;
    opd_error error;

    for (int round = 0; round < 2; round++) {
        for (struct attempt *attempt = session->attempts; attempt; attempt = attempt->next) {
            if (attempt->bound && !is_out(trial, attempt) &&
                attempt_run(trial, attempt, attempt->call.host == trial->hosts[1], round, &error)) {
                attempt_report(trial, attempt, &error);
            }
        }
    }
}

void trial_run(const struct trial *trial)
{
    struct session session = {.offer = {take}, .trial = trial, .end = &session.attempts};
    int hosts = trial->kernel->table.flags & OPD_KERNEL_THREADED ? 2 : 1;

    collect_offers(&session, trial->twins[0]);
    collect_offers(&session, trial->twins[1]);
    for (int host = 0; host < hosts; host++) {
        bind_all(&session, trial->hosts[host]);
        run_all(&session);
        release_all(&session);
    }
    pool_fini(&session.pool);
}

void trial_settle(const struct trial *trial, size_t signature, bool only_contiguous)
{
    struct session session = {
        .offer = {take}, .trial = trial, .settling = true, .end = &session.attempts};

    if (only_contiguous && !takes_contiguous(&trial->kernel->table.signatures[signature])) {
        return;
    }
    collect_offers(&session, trial->twins[0]);
    collect_offers(&session, trial->twins[1]);
    for (struct attempt *attempt = session.attempts; attempt; attempt = attempt->next) {
        attempt->failed = attempt->signature != signature;
    }
    bind_all(&session, trial->hosts[0]);
    run_all(&session);
    for (struct attempt *attempt = session.attempts; attempt; attempt = attempt->next) {
        if (attempt->bound && !is_out(trial, attempt)) {
            attempt->sample->truth = TRUTH_SETTLED;
            attempt->sample->settler.kernel = trial->kernel;
            attempt->sample->settler.signature = signature;
            attempt->sample->settler.tally = &trial->tallies[signature];
        }
    }
    release_all(&session);
    pool_fini(&session.pool);
}
