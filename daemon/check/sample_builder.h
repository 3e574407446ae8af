/* What generators build a sample with.
 *
 * A generator runs twice for each seed, and so builds a pair of samples: one model at two input
 * sizes. pick() gives both the same numbers, and vary() each its own. A generator checks nothing:
 * once a node is refused the sample is marked, later calls do no harm, and another seed is tried.
 */
#ifndef CHECK_SAMPLE_BUILDER_H
#define CHECK_SAMPLE_BUILDER_H

#include "daemon/check/sample.h"

struct generator {
    const char *name; /* an operator of this name needs no fallback */
    void (*build)(struct sample *sample);
    const void *recipe; /* which `build` finds in the sample */
    int weight;         /* a factor on the number of rounds */
};

struct shape {
    int rank;
    int64_t sizes[OPD_MAX_RANK];
};

#define LIST(...) COUNT_OF(((const int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})
#define SHAPE(...) shape_of(LIST(__VA_ARGS__))
#define SCALAR ((struct shape){0})

int64_t pick(struct sample *sample, int64_t least, int64_t most);
bool one_in(struct sample *sample, int64_t odds);
int64_t vary(struct sample *sample, int64_t least, int64_t most);

/* From 1 to `most`, and often just below, at or above a multiple of a vector's width. */
int64_t pick_width(struct sample *sample, int64_t most);

/* Sets the dtype of new values, usually to float32. */
void pick_dtype(struct sample *sample);

struct shape shape_of(size_t rank, const int64_t *sizes);
struct shape shape_like(const struct value *value);

/* Random, within 2 of the mean. */
struct value *input(struct sample *sample, struct shape shape);

/* Random constants. Integers reach both ends. */
struct value *uniform(struct sample *sample, struct shape shape, double least, double most);

/* Weights keep a sum of `terms` products near 1. In a sample with specials, biases sometimes hold
 * them too, and so do weights that `may_be_special`. */
struct value *weights(struct sample *sample, struct shape shape, int64_t terms,
                      bool may_be_special);
struct value *biases(struct sample *sample, struct shape shape);

/* Given constants. */
struct value *constant(struct sample *sample, opd_dtype dtype, struct shape shape,
                       const double *elements);
struct value *scalar(struct sample *sample, double number);
struct value *integers(struct sample *sample, size_t count, const int64_t *items);

/* A copy of any tensor, as an input or a constant. */
struct value *given(struct sample *sample, const opd_tensor *tensor, bool is_constant);

/* Attributes of the next node. Names and strings must outlive the sample. */
void set_int(struct sample *sample, const char *name, int64_t number);
void set_ints(struct sample *sample, const char *name, size_t count, const int64_t *items);
void set_float(struct sample *sample, const char *name, float number);
void set_floats(struct sample *sample, const char *name, size_t count, const float *items);
void set_string(struct sample *sample, const char *name, const char *text);
void set_attribute(struct sample *sample, const opd_attribute *attribute);

/* Adds a node, and returns its first output. NULL stands for an absent input. */
struct value *apply(struct sample *sample, const char *op, size_t count,
                    struct value *const *inputs);

/* Says what the outputs of the sample's one node must be. */
void expect(struct sample *sample, const opd_tensor *outputs, struct case_outcome *outcome);

#define APPLY(sample, op, ...)                                                                     \
    apply(sample, op, COUNT_OF(((struct value *const[]){__VA_ARGS__})),                            \
          (struct value *const[]){__VA_ARGS__})

#endif
