/* A small random graph with its inputs, and what `reference` makes of them. */
#ifndef CHECK_SAMPLE_H
#define CHECK_SAMPLE_H

#include "daemon/base/size.h"
#include "daemon/check/random.h"
#include "daemon/engine/graph/graph.h"

#define SAMPLE_MAX_VALUES 96
#define SAMPLE_MAX_ATTRIBUTES 16

/* Where the expected outputs come from. */
enum expectation {
    EXPECT_ORACLE,   /* the plugin that declares the operator */
    EXPECT_CASE,     /* a case of the plugin's author */
    EXPECT_UNKNOWN,  /* nowhere yet, since the operator is that of the plugin under test */
    EXPECT_BASELINE, /* one of that plugin's signatures */
};

/* How many of a new input's floats are NaN or infinite. */
enum specials {
    SPECIALS_NONE,
    SPECIALS_FEW, /* so that sums over many elements are not all NaN */
    SPECIALS_MANY,
};

/* What a sample that is quantised asks of a kernel. */
enum rounding {
    ROUNDING_NONE,  /* it is not quantised */
    ROUNDING_EXACT, /* float32 holds every number on the way exactly, so no bit may differ */
    ROUNDING_CLOSE, /* only its last node rounds, and may land on a neighbouring integer */
};

/* What became of a given case. */
struct case_outcome {
    size_t runs;
    opd_error error; /* why the operator refuses it */
};

struct sample {
    const struct registry *registry;
    struct graph graph;
    opd_error error; /* its status is set once the sample is of no use */
    struct random model;
    struct random sizes;
    int member;
    const void *recipe; /* of its generator */
    enum expectation expected;
    struct case_outcome *outcome; /* if it is given */
    struct {
        const struct kernel *kernel;
        size_t signature;
        struct signature_result *result;
    } baseline;

    /* A generator may change these at any time. */
    opd_dtype dtype;  /* of new inputs and constants */
    int32_t opset;    /* of new nodes */
    double tolerance; /* a factor on the usual one */
    double mean;      /* of new inputs */
    double outlier;   /* unless 0, one element of each new input, and then there are no specials */
    enum specials specials;
    enum rounding rounding;

    /* For the next node alone. */
    const char *domain;
    size_t output_count;
    const opd_attribute *attributes[SAMPLE_MAX_ATTRIBUTES];
    size_t attribute_count;

    /* By value id. */
    opd_tensor contents[SAMPLE_MAX_VALUES]; /* contiguous, and of the real shape */
    opd_tensor integers[SAMPLE_MAX_VALUES]; /* of quantised weights; their constant owns the data */
    uint32_t repeats[SAMPLE_MAX_VALUES];    /* the axes along which nothing changes */
};

/* Ends the program when memory is short. */
void *must(void *memory);

void sample_init(struct sample *sample, const struct registry *registry, struct random seed,
                 int member);
void sample_fini(struct sample *sample);

/* After the generator. Values that nothing uses become outputs. False if the sample is of no use.
 */
bool sample_link(struct sample *sample);
/* Computes the outputs of the nodes from `first` on. */
bool sample_evaluate(struct sample *sample, size_t first);

/* Rounds the float32 values that exist before a node, constants aside, and evaluates from there.
 * A baseline is dropped, and a given case stays as it is. */
bool sample_round_at(struct sample *sample, size_t node, opd_dtype precision);

/* In place of evaluating: gives the outputs memory, and no elements. */
void sample_leave_unknown(struct sample *sample);

/* New contents for a value, in place of any that it had. */
opd_tensor *sample_give_memory(struct sample *sample, const struct value *value);

/* Lowers the shape of a value's contents to the one that the data gave it. */
void sample_reshape(opd_tensor *contents, const int64_t *shape);

/* One line for each node. */
void sample_print(const struct sample *sample, FILE *file);

#endif
