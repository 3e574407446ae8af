/* Runs an attempt, and checks its outputs, its inputs and all the memory around them. */
#include "daemon/trial/attempt.h"

#include "daemon/base/map.h"
#include "daemon/trial/mirror.h"
#include "plugins/common/element.h"
#include "proto/text.h"

double usual_tolerance(opd_dtype dtype)
{
    return dtype == OPD_FLOAT32    ? 2e-5
           : dtype == OPD_FLOAT16  ? 2e-3
           : dtype == OPD_BFLOAT16 ? 2e-2
                                   : 1e-11;
}

static double tolerance_of(const struct attempt *attempt, opd_dtype dtype)
{
    const opd_call *call = &attempt->call;

    if (dtype == OPD_FLOAT32) {
        dtype = call->options & OPD_CALL_TF32 ? OPD_FLOAT16 : call->precision;
    }
    /* A case's outputs were computed from inputs that had not been rounded. */
    bool rounded = attempt->sample->truth == TRUTH_GIVEN && call->precision != OPD_FLOAT32;

    return usual_tolerance(dtype) * (rounded ? 4 : 1) * attempt->sample->tolerance *
           (call->kernel->flags & OPD_KERNEL_WINOGRAD ? 5 : 1);
}

opd_status compare_contents(const opd_tensor *got, const opd_tensor *wanted, double tolerance,
                            opd_error *error)
{
    int64_t count = opd_shape_count(got->rank, got->shape);

    for (int64_t i = 0; i < count; i++) {
        double a = tensor_get(got, i);
        double b = tensor_get(wanted, i);
        bool right = !dtype_is_float(got->dtype)
                         ? tensor_get_int(got, i) == tensor_get_int(wanted, i)
                     : isfinite(b) ? fabs(a - b) <= tolerance * (1 + fabs(b))
                                   : a == b || (isnan(a) && isnan(b));
        if (!right) {
            int64_t index[OPD_MAX_RANK];

            for (int axis = 0; axis < got->rank; axis++) {
                index[axis] = i / wanted->strides[axis] % wanted->shape[axis];
            }
            return OPD_FAIL(error, OPD_INTERNAL, "element %s is %.9g; expected %.9g",
                            list_text(got->rank, index).text, a, b);
        }
    }
    return OPD_OK;
}

/* Outputs must be right, inputs unchanged, and all between and around them untouched. */
static opd_status check_operand(struct attempt *attempt, size_t operand, uint64_t *digest,
                                opd_error *error)
{
    const opd_tensor *wanted = contents_of(attempt, operand);
    const opd_tensor *tensor = &attempt->tensors[operand];
    opd_tensor whole = attempt->layouts[operand];
    struct buffer scratch;
    struct buffer rounded;
    opd_status status = OPD_OK;

    attempt->fault = FAULT_WRONG;
    if (memcmp(tensor->shape, wanted->shape, sizeof wanted->shape) != 0) {
        return OPD_FAIL(error, OPD_INTERNAL, "the shape is %s; expected %s",
                        list_text(tensor->rank, tensor->shape).text,
                        list_text(wanted->rank, wanted->shape).text);
    }
    opd_tensor held = attempt_contents(attempt, operand, &rounded);
    opd_tensor got = held;
    buffer_init_tensor(&scratch, &got, FILL_NAN);
    copy_elements(&got, tensor);
    if (operand >= attempt->region.input_count) {
        *digest = *digest * 31 + hash_bytes(got.data, contents_bytes(&got));
        status = compare_contents(&got, &held, tolerance_of(attempt, got.dtype), error);
    } else if (!same_contents(&got, &held)) {
        attempt->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "this input was changed");
    }
    buffer_fini(&scratch);
    buffer_fini(&rounded);

    whole.data = tensor->data;
    buffer_wipe(&attempt->buffers[operand], &whole);
    if (!status && !buffer_is_clean(&attempt->buffers[operand], 0)) {
        attempt->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "a gap or the padding was written");
    }
    return status;
}

/* The second round is recorded, where the host would record it. */
static opd_status run_on_device(struct attempt *attempt, const struct buffer *workspace, int fill,
                                bool in_place, opd_error *error)
{
    opd_call *call = &attempt->call;
    struct mirror mirrors[MAX_OPERANDS + 1] = {
        {workspace, &call->workspace, .alignment = OPD_DEVICE_ALIGNMENT}};
    bool recorded = fill == FILL_HUGE && !(call->kernel->flags & OPD_KERNEL_UNRECORDED) &&
                    !(call->node->declaration->flags & OPD_OPERATOR_DATA_DEPENDENT);
    size_t count = 1;

    for (size_t i = 0; i < operand_count(attempt); i++) {
        if (!attempt->buffers[i].mapping) {
            continue;
        }
        if (operand_of(attempt, i)->flags & OPD_OPERAND_HOST) {
            recorded &= (attempt->values[i]->flags & OPD_VALUE_CONSTANT) != 0;
            continue;
        }
        bool shared = in_place && i == call->input_count;
        mirrors[count++] =
            (struct mirror){&attempt->buffers[i], &attempt->tensors[i].data,
                            shared ? &attempt->tensors[attempt->in_place].data : NULL,
                            .alignment = attempt->alignments[i]};
    }
    return mirror_run(call, mirrors, count, recorded, error);
}

/* A shape past its bound is not taken over, so check_operand() reports it. */
static void record_outputs(struct attempt *attempt)
{
    for (size_t i = attempt->region.input_count; i < operand_count(attempt); i++) {
        const opd_value *value = attempt->values[i];
        const opd_tensor *tensor = &attempt->tensors[i];
        opd_tensor *contents = &attempt->sample->contents[value_of(value)->id];
        bool fits = true;

        for (int axis = 0; axis < value->rank; axis++) {
            fits &= tensor->shape[axis] >= 0 && tensor->shape[axis] <= value->shape[axis];
        }
        if (fits) {
            sample_reshape(contents, tensor->shape);
            copy_elements(contents, tensor);
        }
    }
}

static opd_status run_once(struct attempt *attempt, int fill, bool in_place, uint64_t *digest,
                           opd_error *error)
{
    opd_call *call = &attempt->call;
    struct buffer workspace;

    attempt_load(attempt, false, fill);
    for (size_t i = call->input_count; i < operand_count(attempt); i++) {
        if (in_place && i == call->input_count) {
            attempt->tensors[i].data = attempt->tensors[attempt->in_place].data;
            attempt->buffers[i] = attempt->buffers[attempt->in_place];
            attempt->buffers[attempt->in_place] = (struct buffer){0};
        } else {
            buffer_init_tensor(&attempt->buffers[i], &attempt->tensors[i], fill);
        }
    }
    call->workspace = buffer_init(&workspace, call->workspace_bytes, OPD_ALIGNMENT, fill);

    attempt->fault = FAULT_ERROR;
    opd_status status = call->input_alignments
                            ? run_on_device(attempt, &workspace, fill, in_place, error)
                            : call_run(call, error);
    size_t used = (unsigned char *)call->workspace - workspace.start + call->workspace_bytes;

    if (!status && !buffer_is_clean(&workspace, used)) {
        attempt->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "it wrote past its workspace");
    }
    if (!status && attempt->sample->truth == TRUTH_UNKNOWN && fill == FILL_NAN) {
        record_outputs(attempt);
    }
    for (size_t i = 0; !status && i < operand_count(attempt); i++) {
        if (attempt->buffers[i].mapping && check_operand(attempt, i, digest, error)) {
            status = error_prefix(error, "%s%s: ", attempt->values[i]->name,
                                  in_place ? ", in place" : "");
        }
    }
    buffer_fini(&workspace);
    call->workspace = NULL;
    attempt_reset(attempt);
    return status;
}

static uint32_t leading_dtype(const struct attempt *attempt)
{
    return attempt->values[0] ? OPD_BIT(attempt->values[0]->dtype) : 0;
}

/* Matching its own results on the same strides shows nothing. */
static void note_agreement(const struct attempt *attempt, struct tally *tally)
{
    const struct sample *sample = attempt->sample;
    bool settled = sample->truth == TRUTH_SETTLED;

    if (sample->truth == TRUTH_UNKNOWN || is_oracle(attempt) ||
        (settled && sample->settler.tally == tally && attempt->plain)) {
        return;
    }
    tally->agreed |= OPD_BIT(sample->truth);
    tally->dtypes_agreed |= leading_dtype(attempt);
    if (settled) {
        sample->settler.tally->agreed |= OPD_BIT(TRUTH_SETTLED);
        sample->settler.tally->dtypes_agreed |= leading_dtype(attempt);
    }
}

static void name_the_truth(const struct sample *sample, opd_error *error)
{
    if (sample->truth == TRUTH_SETTLED) {
        error_append(error, ", as kernel %s gives with signature %zu",
                     sample->settler.kernel->table.name, sample->settler.signature);
    } else if (sample->truth == TRUTH_UNKNOWN) {
        error_append(error, ", as in the run before; is it left unwritten, or read from padding?");
    }
}

opd_status attempt_run(const struct trial *trial, struct attempt *attempt, int host, int round,
                       opd_error *error)
{
    bool in_place = round == 1 && attempt->in_place < MAX_OPERANDS;
    struct tally *tally = &trial->tallies[attempt->signature];
    uint64_t digest = 0;

    attempt_enter(trial, attempt, "run");
    if (attempt->sample->outcome) {
        attempt->sample->outcome->runs++;
    }
    opd_status status = run_once(attempt, round ? FILL_HUGE : FILL_NAN, in_place, &digest, error);

    /* Nobody knows which elements a new operator takes, so it may refuse random ones. */
    if (status && attempt->fault == FAULT_ERROR && attempt->sample->truth == TRUTH_UNKNOWN) {
        note_refusal(tally, error);
        attempt->failed = true;
        return OPD_OK;
    }
    tally->runs++;
    tally->dtypes_run |= leading_dtype(attempt);
    if (!status) {
        note_agreement(attempt, tally);
    } else if (attempt->fault == FAULT_WRONG) {
        name_the_truth(attempt->sample, error);
    }
    if (status || round == 1) {
        return status;
    }
    /* XNNPACK chooses its tiles by the thread count, and promises nothing of this kind. Nor
     * does the ABI ask it of a stranger. */
    if (host == 1 && !trial->scene && attempt->digest && digest != attempt->digest &&
        strcmp(trial->kernel->plugin->table.name, "xnnpack") != 0) {
        return OPD_FAIL(error, OPD_INTERNAL, "the result differs in its bits from one thread's");
    }
    attempt->digest = digest;
    return OPD_OK;
}
