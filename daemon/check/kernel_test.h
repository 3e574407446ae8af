/* Takes one kernel through all its stages at one node of a pair of twins, and judges it. */
#ifndef TRIAL_TRIAL_H
#define TRIAL_TRIAL_H

#include "daemon/trial/sample.h"

/* X(constant, name in reports) */
#define FAULT_LIST(X)                                                                              \
    X(FAULT_ERROR, "error")                                                                        \
    X(FAULT_WRONG, "wrong_result")                                                                 \
    X(FAULT_OVERRUN, "overrun")                                                                    \
    X(FAULT_FORMAT, "false_format")                                                                \
    X(FAULT_BATCH, "false_batch")                                                                  \
    X(FAULT_CRASH, "crash")                                                                        \
    X(FAULT_HANG, "hang")

enum fault {
#define X(constant, name) constant,
    FAULT_LIST(X)
#undef X
};

#define SCENE_TEXT_SIZE 2048

/* What is known of one signature. */
struct tally {
    size_t runs;
    size_t refusals;
    size_t failures;
    uint32_t agreed;   /* OPD_BIT of each enum truth, but its own results, that it has matched */
    char refusal[200]; /* the last reason that the kernel itself gave, or else its operator */

    /* OPD_BIT of each dtype of the leading operand that has run, and that has matched a truth. */
    uint32_t dtypes_run;
    uint32_t dtypes_agreed;

    /* The first failure, in an inquest. */
    enum fault fault;
    char message[512];
    char sample[SCENE_TEXT_SIZE];

    /* Unless OPD_FORMAT_NONE, operands are dense in this format, whatever the signature says. */
    opd_format forced;
};

/* What a plugin was last asked to do, for whoever finds the process dead. */
struct scene {
    _Atomic uint64_t changes;
    struct tally *tally; /* NULL outside a kernel's stages */
    const char *stage;   /* a literal */
    char sample[SCENE_TEXT_SIZE];
};

struct trial {
    const struct kernel *kernel;
    struct tally *tallies; /* one for each signature */
    struct sample *twins[2];
    size_t node;
    opd_dtype precision;      /* if it is not float32, the node's inputs are rounded to it */
    const opd_host *hosts[2]; /* with one thread, and with more */
    struct random random;
    const char *origin; /* names the sample in reports */
    /* In an inquest, where a signature's first failure is kept, and is its last. Without it the
     * first few are printed. */
    struct scene *scene;
};

/* Whether some operand may be held in this dtype. */
bool kernel_offers(const opd_kernel *kernel, opd_dtype precision);

void trial_run(const struct trial *trial);

/* Lets one signature, on dense operands, settle the outputs of twins whose truth is unknown. */
void trial_settle(const struct trial *trial, size_t signature, bool only_contiguous);

/* Notes a stage outside any kernel's. `scene` and `sample` may be NULL. */
void scene_enter(struct scene *scene, const char *stage, const struct sample *sample);

#endif
