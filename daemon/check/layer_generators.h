/* Where samples come from. A kernel for a new operator needs a line in recipes.c, unless its inputs
 * simply broadcast. A kernel that claims a new region needs a function in motifs.c. */
#ifndef TRIAL_GENERATORS_H
#define TRIAL_GENERATORS_H

#include "daemon/trial/compose.h"

struct generator {
    const char *name; /* an operator of this name needs no fallback */
    void (*build)(struct sample *sample, const void *data);
    const void *data;
    int weight; /* a factor on the number of rounds */
};

/* Each ends with a zeroed entry. */
extern const struct generator layer_generators[];
extern const struct generator motif_generators[];
extern const char *const recipes[];

/* `data` is a recipe. */
void build_recipe(struct sample *sample, const void *data);

/* The fallback. `data` is a struct declaration. */
void build_pointwise(struct sample *sample, const void *data);

/* ---- Pieces that generators share ---- */

/* Usually float32. */
void pick_dtype(struct sample *sample);

/* An input of `channels`, with `axes` spatial sizes from `least` to `most`. */
struct value *image(struct sample *sample, int axes, int64_t channels, int64_t least, int64_t most);

/* A Conv that is square, and padded to keep the size at stride 1. */
struct value *convolution(struct sample *sample, struct value *x, int64_t channels, int64_t kernel,
                          int64_t stride, int64_t groups);

/* Relu or Clip. */
struct value *clamp(struct sample *sample, struct value *x);

/* Any activation, in any of its spellings. */
struct value *activation(struct sample *sample, struct value *x);

/* With the operands in either order. */
struct value *commute(struct sample *sample, const char *op, struct value *a, struct value *b);

#endif
