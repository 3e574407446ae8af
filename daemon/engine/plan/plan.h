/* A plan: the steps that compute one graph at one set of shapes and formats, and where each tensor
 * lies. Making one decides everything and packs nothing, so it also serves `explain`. */
#ifndef PLAN_PLAN_H
#define PLAN_PLAN_H

#include "daemon/engine/plan/search.h"

/* One value in one placement. It has memory of its own, or lies inside its base. */
struct slot {
    const struct value *value;
    size_t id;
    struct order order; /* what it was made in; it names layouts that the strides leave open */
    int64_t strides[OPD_MAX_RANK];
    unsigned site;
    opd_dtype dtype; /* as it is held */
    struct slot *base;
    int64_t offset;          /* in elements from the base's element [0,...,0] */
    struct operand *source;  /* the output that makes it; NULL for a constant */
    struct operand *readers; /* a list */
    struct slot *sibling;    /* the same value in another placement */

    /* For a slot with no base that is no constant. Times are indices of steps. */
    size_t born;
    size_t dies;
    size_t position; /* bytes into the host's arena, or the device's */
};

struct operand {
    struct step *step;
    struct slot *slot; /* NULL when absent */
    struct need need;
    struct operand *next_reader;
};

struct step {
    enum action action;
    bool conversion;
    bool on_device;             /* it queues work there, or is a view of what lies there */
    struct candidate candidate; /* for a kernel, a view or a place */
    const struct node *node;    /* the heaviest; for a copy, the one next to it, if any */
    size_t port;                /* of a gather or scatter: which input or output of the graph */
    opd_format format;          /* of a scatter */
    size_t staging;             /* of either, on the device: bytes into its pinned memory */
    struct operand *inputs;
    size_t input_count;
    struct operand *outputs; /* in one array with the inputs, after them */
    size_t output_count;
    int64_t start_ns; /* of the latest run */
    int64_t time_ns;
};

/* The working memory of a run. */
struct footprint {
    size_t host;
    size_t device;
    size_t inputs; /* pinned, for tensors on their way to the device, and from it */
    size_t outputs;
};

struct plan {
    struct graph graph; /* its pool holds the rest */
    struct problem problem;
    struct step **steps; /* all gathers, then the work, then one scatter per output */
    size_t step_count;
    size_t gather_count;
    struct slot **slots;
    size_t slot_count;
    const struct candidate **starts; /* by node index, for search() to make a plan like it */
    struct footprint bytes;          /* without workspaces */
    bool uses_device;                /* some step does */
    opd_dtype precision;             /* the narrow dtype if any step uses it, else float32 */
    size_t conversions;
    size_t conversion_bytes;
    double cost;
    int64_t plan_ns;
};

/* May exchange the kernels of a plan whose layouts are settled. Zeroed, it does nothing. */
struct reviser {
    opd_status (*revise)(struct plan *plan, void *context, opd_error *error);
    void *context;
};

/* Plans plan->graph, which has its shapes. With `like`, a plan of the same graph at another batch
 * size, its kernels are kept if they all still fit. Of `problem`, the graph is ignored. */
opd_status plan_make(struct plan *plan, const struct problem *problem, const struct plan *like,
                     struct reviser reviser, opd_error *error);

/* Lets producers write straight into the outputs of Concat and its like. */
void plan_embed(struct plan *plan);

/* Gives each slot that needs memory a position, so that slots alive together do not overlap. */
opd_status plan_lay_out(struct plan *plan, opd_error *error);

/* Sets the strides and offset of a view step's output from its input's; false if there are none. */
bool step_view(const struct step *step, size_t output, const int64_t *input_strides,
               int64_t *strides, int64_t *offset);

static inline struct slot *slot_root(struct slot *slot)
{
    while (slot->base) {
        slot = slot->base;
    }
    return slot;
}

static inline size_t slot_bytes(const struct slot *slot)
{
    return site_bytes(slot->value, slot->site);
}

/* Its dtype, shape and strides, without data. */
opd_tensor slot_tensor(const struct slot *slot);

/* Whether this input of a place step lies in the output already. */
bool step_has_in_place(const struct step *step, size_t input);

static inline struct step *plan_scatter(const struct plan *plan, size_t output)
{
    return plan->steps[plan->step_count - plan->graph.output_count + output];
}

#endif
