/* One call of a kernel in a trial: one region of one twin, with one signature. */
#ifndef TRIAL_ATTEMPT_H
#define TRIAL_ATTEMPT_H

#include <string.h>

#include "daemon/engine/call.h"
#include "daemon/trial/buffer.h"
#include "daemon/trial/trial.h"

#define MAX_OPERANDS 24

struct attempt {
    struct attempt *next;
    struct sample *sample;
    opd_region region;
    size_t signature;
    size_t output_count;

    opd_call call;
    bool owns_packing;
    bool bound;
    bool failed;
    bool plain;       /* its strides are those on which a truth is settled */
    enum fault fault; /* of the failure in hand */

    /* The inputs, then the outputs. */
    const opd_value *values[MAX_OPERANDS];
    opd_tensor layouts[MAX_OPERANDS];
    opd_tensor tensors[MAX_OPERANDS]; /* what the kernel sees */
    opd_tensor *pointers[MAX_OPERANDS];
    struct buffer buffers[MAX_OPERANDS];
    uint32_t alignments[MAX_OPERANDS]; /* on a device */
    size_t in_place;                   /* the input that output 0 may overwrite, or MAX_OPERANDS */
    uint64_t digest;                   /* of the results on one thread */
};

static inline size_t operand_count(const struct attempt *attempt)
{
    return attempt->region.input_count + attempt->output_count;
}

static inline bool is_packed(const struct attempt *attempt, size_t operand)
{
    return operand < attempt->region.input_count && call_packs(&attempt->call, operand);
}

static inline const opd_operand *operand_of(const struct attempt *attempt, size_t operand)
{
    size_t inputs = attempt->region.input_count;

    return operand < inputs ? signature_input(attempt->call.signature, operand)
                            : signature_output(attempt->call.signature, operand - inputs);
}

static inline const opd_tensor *contents_of(const struct attempt *attempt, size_t operand)
{
    return &attempt->sample->contents[value_of(attempt->values[operand])->id];
}

static inline size_t contents_bytes(const opd_tensor *tensor)
{
    return opd_shape_count(tensor->rank, tensor->shape) * opd_dtype_size(tensor->dtype);
}

static inline bool same_contents(const opd_tensor *a, const opd_tensor *b)
{
    return a->rank == b->rank && memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
           memcmp(a->data, b->data, contents_bytes(a)) == 0;
}

static inline void note_refusal(struct tally *tally, const opd_error *error)
{
    tally->refusals++;
    (void)snprintf(tally->refusal, sizeof tally->refusal, "%s", error->message);
}

/* Whether its own plugin has made the expected outputs. */
static inline bool is_oracle(const struct attempt *attempt)
{
    const struct kernel *kernel = (const struct kernel *)attempt->call.kernel;

    return attempt->sample->truth == TRUTH_EVALUATED &&
           kernel->plugin == node_of(attempt->call.node)->declaration->plugin;
}

/* ---- operands.c ---- */

/* Picks dtypes, strides and alignments that the signature allows. With `dense` the strides have no
 * gaps, and are those of `format` unless that is OPD_FORMAT_NONE. */
void attempt_lay_out(struct attempt *attempt, struct random random, bool dense, opd_format format);

/* Shows the kernel tensors without data. */
void attempt_reset(struct attempt *attempt);

/* Gives memory and elements to the inputs that are packed, or to the others. */
void attempt_load(struct attempt *attempt, bool packed, int fill);

/* What the operand should hold, contiguous and in the dtype that the kernel has it in. */
opd_tensor attempt_contents(const struct attempt *attempt, size_t operand, struct buffer *buffer);

/* ---- judge.c ---- */

/* A float may be off by `tolerance`, times one more than its size. Both tensors are contiguous. */
opd_status compare_contents(const opd_tensor *got, const opd_tensor *wanted, double tolerance,
                            opd_error *error);
double usual_tolerance(opd_dtype dtype);

/* Runs a bound call on the trial's host 0 or 1, in round 0 or 1, and checks all that it touched. */
opd_status attempt_run(const struct trial *trial, struct attempt *attempt, int host, int round,
                       opd_error *error);

/* ---- report.c ---- */

/* Comes before each stage of the kernel. `stage` is a literal. */
void attempt_enter(const struct trial *trial, const struct attempt *attempt, const char *stage);
void attempt_report(const struct trial *trial, struct attempt *attempt, const opd_error *error);

#endif
