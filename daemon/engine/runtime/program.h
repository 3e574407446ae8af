/* What a plan needs in order to run: packed weights and bound kernels. Once it is made, only its
 * recordings change, so any number of contexts may use it at once. */
#ifndef ENGINE_RUNTIME_PROGRAM_H
#define ENGINE_RUNTIME_PROGRAM_H

#include "daemon/engine/runtime/weights.h"

/* What all runs of one step share. */
struct bound_step {
    opd_call call; /* of a kernel, without its tensors and its workspace */
    struct weight *packing;
    bool bound;
    bool repacks;       /* some packed input is no constant */
    bool uses_host;     /* on a device: some operand but a constant lies in host memory */
    int64_t *offsets;   /* of a move or a place: where each input goes, in bytes; -1 for nowhere */
    struct move *moves; /* and, on the host, how */
    size_t group_end;   /* on the host: the steps up to this one run in one go */
    bool parallel;      /* and are worth the thread pool */
};

/* The device's recordings of a program. They belong to whoever has the device's lock. */
struct recordings {
    bool has_run;
    bool made;             /* as far as that was possible */
    uint64_t arena_serial; /* of the allocation whose addresses they hold */
    struct {
        void *handle; /* of the steps from this one up to `end` */
        size_t end;
    } at[]; /* by step */
};

struct program {
    const struct plan *plan;
    struct weights *weights; /* the model's */
    struct pool pool;
    struct bound_step *steps;
    struct weight **constants;     /* by slot id */
    struct recordings *recordings; /* NULL unless the plan uses a device */
    struct footprint bytes;        /* the plan's, with a workspace behind each arena */
    size_t private_bytes;          /* held by this program alone */
};

/* One step's arguments. Each context has its own. */
struct step_call {
    opd_call call;
    opd_tensor *tensors; /* inputs, then outputs */
};

/* Under the model's lock. Call program_fini() whatever the result. A zeroed program needs none. */
opd_status program_init(struct program *program, const struct plan *plan, struct weights *weights,
                        opd_error *error);
void program_fini(struct program *program);

/* Fills in a step's arguments from `pool`, all but the addresses. */
opd_status program_make_call(const struct program *program, size_t index, struct pool *pool,
                             struct step_call *call, opd_error *error);

void program_drop_recordings(const struct program *program);

/* The dtype, shape and strides that an operand has in memory, even if it is packed. */
opd_tensor operand_tensor(const struct plan_operand *operand);

/* In bytes, from the start of the slot whose memory it is. */
int64_t slot_offset_in_root(const struct plan_slot *slot);

static inline bool step_is_idle(const struct step *step)
{
    return step->action == ACTION_VIEW || step->action == ACTION_SCATTER;
}

static inline bool step_is_data_dependent(const struct step *step)
{
    return step->action == ACTION_KERNEL &&
           (step->node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT);
}

/* Whether `prepare` reads this input, and `run` does not. */
static inline bool step_packs(const struct step *step, size_t input)
{
    return step->action == ACTION_KERNEL && step->inputs[input].slot &&
           (signature_input(step->candidate.signature, input)->flags & OPD_OPERAND_PACKED);
}

#endif
