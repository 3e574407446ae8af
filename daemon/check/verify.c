#include "daemon/check/verify.h"

#include "daemon/base/map.h"
#include "daemon/check/device_run.h"
#include "daemon/check/report.h"
#include "plugins/common/element.h"
#include "proto/util/text.h"

double usual_tolerance(opd_dtype dtype)
{
    return dtype == OPD_FLOAT32    ? 2e-5
           : dtype == OPD_FLOAT16  ? 2e-3
           : dtype == OPD_BFLOAT16 ? 2e-2
                                   : 1e-11;
}

static double tolerance_of(const struct kernel_instance *instance, opd_dtype dtype)
{
    const opd_call *call = &instance->call;

    if (!dtype_is_float(dtype)) {
        return instance->sample->rounding == ROUNDING_CLOSE;
    }
    if (instance->sample->rounding == ROUNDING_EXACT && call->precision == OPD_FLOAT32) {
        return 0;
    }
    if (dtype == OPD_FLOAT32) {
        dtype = call->options & OPD_CALL_TF32 ? OPD_FLOAT16 : call->precision;
    }
    /* A case's outputs were computed from inputs that had not been rounded. */
    bool rounded = instance->sample->expected == EXPECT_CASE && call->precision != OPD_FLOAT32;

    return usual_tolerance(dtype) * (rounded ? 4 : 1) * instance->sample->tolerance *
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
                         ? tensor_get_int(got, i) == tensor_get_int(wanted, i) ||
                               (tolerance >= 1 && fabs(a - b) <= 1)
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

/* The sign and payload of a NaN mean nothing, and follow the order of an instruction's operands. */
static uint64_t digest_of(const opd_tensor *tensor)
{
    for (int64_t i = 0; i < opd_shape_count(tensor->rank, tensor->shape); i++) {
        if (isnan(tensor_get(tensor, i))) {
            tensor_set(tensor, i, NAN);
        }
    }
    return hash_bytes(tensor->data, contents_bytes(tensor));
}

/* Outputs must be right, inputs unchanged, and all between and around them untouched. */
static opd_status check_operand(struct kernel_instance *instance, size_t operand, uint64_t *digest,
                                opd_error *error)
{
    const opd_tensor *wanted = contents_of(instance, operand);
    const opd_tensor *tensor = &instance->tensors[operand];
    opd_tensor whole = instance->layouts[operand];
    struct guarded_buffer scratch;
    struct guarded_buffer rounded;
    opd_status status = OPD_OK;

    instance->fault = FAULT_WRONG;
    if (memcmp(tensor->shape, wanted->shape, sizeof wanted->shape) != 0) {
        return OPD_FAIL(error, OPD_INTERNAL, "the shape is %s; expected %s",
                        list_text(tensor->rank, tensor->shape).text,
                        list_text(wanted->rank, wanted->shape).text);
    }
    opd_tensor held = instance_contents(instance, operand, &rounded);
    opd_tensor got = held;
    buffer_init_tensor(&scratch, &got, FILL_NAN);
    copy_elements(&got, tensor);
    if (operand >= instance->region.input_count) {
        *digest = *digest * 31 + digest_of(&got);
        status = compare_contents(&got, &held, tolerance_of(instance, got.dtype), error);
    } else if (!same_contents(&got, &held)) {
        instance->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "this input was changed");
    }
    buffer_fini(&scratch);
    buffer_fini(&rounded);

    whole.data = tensor->data;
    buffer_wipe(&instance->buffers[operand], &whole);
    if (!status && !buffer_is_clean(&instance->buffers[operand], 0)) {
        instance->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "a gap or the padding was written");
    }
    return status;
}

/* The second round is recorded, where the host would record it. */
static opd_status run_on_device(struct kernel_instance *instance,
                                const struct guarded_buffer *workspace, int fill, bool in_place,
                                opd_error *error)
{
    opd_call *call = &instance->call;
    struct device_copy copies[MAX_OPERANDS + 1] = {
        {workspace, &call->workspace, .alignment = OPD_DEVICE_ALIGNMENT}};
    bool recorded = fill == FILL_HUGE && !(call->kernel->flags & OPD_KERNEL_UNRECORDED) &&
                    !(call->node->declaration->flags & OPD_OPERATOR_DATA_DEPENDENT);
    size_t count = 1;

    for (size_t i = 0; i < operand_count(instance); i++) {
        if (!instance->buffers[i].mapping) {
            continue;
        }
        if (operand_of(instance, i)->flags & OPD_OPERAND_HOST) {
            recorded &= (instance->values[i]->flags & OPD_VALUE_CONSTANT) != 0;
            continue;
        }
        bool shared = in_place && i == call->input_count;
        copies[count++] =
            (struct device_copy){&instance->buffers[i], &instance->tensors[i].data,
                                 shared ? &instance->tensors[instance->in_place].data : NULL,
                                 .alignment = instance->alignments[i]};
    }
    return device_run(call, copies, count, recorded, error);
}

/* A shape past its bound is not taken over, so check_operand() reports it. */
static void record_outputs(struct kernel_instance *instance)
{
    for (size_t i = instance->region.input_count; i < operand_count(instance); i++) {
        const opd_value *value = instance->values[i];
        const opd_tensor *tensor = &instance->tensors[i];
        opd_tensor *contents = &instance->sample->contents[value_of(value)->id];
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

static opd_status run_once(struct kernel_instance *instance, int fill, bool in_place,
                           uint64_t *digest, opd_error *error)
{
    opd_call *call = &instance->call;
    struct guarded_buffer workspace;

    instance_load(instance, false, fill);
    for (size_t i = call->input_count; i < operand_count(instance); i++) {
        if (in_place && i == call->input_count) {
            instance->tensors[i].data = instance->tensors[instance->in_place].data;
            instance->buffers[i] = instance->buffers[instance->in_place];
            instance->buffers[instance->in_place] = (struct guarded_buffer){0};
        } else {
            buffer_init_tensor(&instance->buffers[i], &instance->tensors[i], fill);
        }
    }
    call->workspace = buffer_init(&workspace, call->workspace_bytes, OPD_ALIGNMENT, fill);

    instance->fault = FAULT_ERROR;
    opd_status status = call->input_alignments
                            ? run_on_device(instance, &workspace, fill, in_place, error)
                            : call_run(call, error);
    size_t used = (unsigned char *)call->workspace - workspace.start + call->workspace_bytes;

    if (!status && !buffer_is_clean(&workspace, used)) {
        instance->fault = FAULT_OVERRUN;
        status = OPD_FAIL(error, OPD_INTERNAL, "it wrote past its workspace");
    }
    if (!status && instance->sample->expected == EXPECT_UNKNOWN && fill == FILL_NAN) {
        record_outputs(instance);
    }
    for (size_t i = 0; !status && i < operand_count(instance); i++) {
        if (instance->buffers[i].mapping && check_operand(instance, i, digest, error)) {
            status = error_prefix(error, "%s%s: ", instance->values[i]->name,
                                  in_place ? ", in place" : "");
        }
    }
    buffer_fini(&workspace);
    call->workspace = NULL;
    instance_reset(instance);
    return status;
}

static uint32_t leading_dtype(const struct kernel_instance *instance)
{
    return instance->values[0] ? OPD_BIT(instance->values[0]->dtype) : 0;
}

/* Matching its own results on the same strides shows nothing. */
static void note_agreement(const struct kernel_instance *instance, struct signature_result *result)
{
    const struct sample *sample = instance->sample;
    bool has_baseline = sample->expected == EXPECT_BASELINE;

    if (sample->expected == EXPECT_UNKNOWN || is_oracle(instance) ||
        (has_baseline && sample->baseline.result == result && instance->plain)) {
        return;
    }
    result->agreed |= OPD_BIT(sample->expected);
    result->dtypes_agreed |= leading_dtype(instance);
    if (has_baseline) {
        sample->baseline.result->agreed |= OPD_BIT(EXPECT_BASELINE);
        sample->baseline.result->dtypes_agreed |= leading_dtype(instance);
    }
}

static void name_expectation(const struct sample *sample, opd_error *error)
{
    if (sample->expected == EXPECT_BASELINE) {
        error_append(error, ", as kernel %s gives with signature %zu",
                     sample->baseline.kernel->table.name, sample->baseline.signature);
    } else if (sample->expected == EXPECT_UNKNOWN) {
        error_append(error, ", as in the run before; is it left unwritten, or read from padding?");
    }
}

opd_status verify_instance(const struct kernel_test *test, struct kernel_instance *instance,
                           int host, int round, opd_error *error)
{
    bool in_place = round == 1 && instance->in_place < MAX_OPERANDS;
    struct signature_result *result = &test->results[instance->signature];
    uint64_t digest = 0;

    trace_instance(test, instance, "run");
    if (instance->sample->outcome) {
        instance->sample->outcome->runs++;
    }
    opd_status status = run_once(instance, round ? FILL_HUGE : FILL_NAN, in_place, &digest, error);

    /* Nobody knows which elements a new operator takes, so it may refuse random ones. */
    if (status && instance->fault == FAULT_ERROR && instance->sample->expected == EXPECT_UNKNOWN) {
        note_refusal(result, error);
        instance->failed = true;
        return OPD_OK;
    }
    result->runs++;
    result->dtypes_run |= leading_dtype(instance);
    if (!status) {
        note_agreement(instance, result);
    } else if (instance->fault == FAULT_WRONG) {
        name_expectation(instance->sample, error);
    }
    if (status || round == 1) {
        return status;
    }
    /* XNNPACK chooses its tiles by the thread count, and promises nothing of this kind. Nor
     * does the ABI ask it of other plugins. */
    if (host == 1 && !test->trace && instance->digest && digest != instance->digest &&
        strcmp(test->kernel->plugin->table.name, "xnnpack") != 0) {
        return OPD_FAIL(error, OPD_INTERNAL, "the result differs in its bits from one thread's");
    }
    instance->digest = digest;
    return OPD_OK;
}
