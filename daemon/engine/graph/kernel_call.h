/* Calling kernels: whether a signature fits a region, and one whole call from start to end. */
#ifndef ENGINE_GRAPH_KERNEL_CALL_H
#define ENGINE_GRAPH_KERNEL_CALL_H

#include "daemon/engine/graph/graph.h"

/* The region of one node with its own inputs. It points to *node, which must stay. */
opd_region region_of_node(const opd_node *const *node);

static inline const struct node *region_last(const opd_region *region)
{
    return node_of(region->nodes[region->node_count - 1]);
}

/* A call as `supports` sees it. */
opd_call call_new(const opd_host *host, const struct kernel *kernel, const opd_signature *signature,
                  const opd_region *region);

/* Checks dtypes and ranks, then asks the kernel. `error` may be NULL. */
opd_status call_supports(const opd_call *call, opd_estimate *estimate, opd_error *error);

static inline bool call_packs(const opd_call *call, size_t input)
{
    return call->region->inputs[input] &&
           (signature_input(call->signature, input)->flags & OPD_OPERAND_PACKED);
}

/* Whether the operand takes the integers of quantised weights, in place of their floats. */
static inline bool operand_takes_integers(const opd_operand *operand, const opd_value *value)
{
    return (operand->flags & OPD_OPERAND_PACKED) && (operand->flags & OPD_OPERAND_QUANTIZED) &&
           value->quantization;
}

/* Whether any operand of the kernel is quantised. */
bool kernel_is_quantized(const opd_kernel *kernel);

/* Calls one stage, if the kernel has it, and makes sure that a failure fills `error`. */
opd_status call_stage(opd_status (*stage)(opd_call *, opd_error *), opd_call *call,
                      opd_error *error);
opd_status call_run(const opd_call *call, opd_error *error);
void call_unbind(opd_call *call);

/* After a data-dependent kernel has run: whether its outputs are within their upper bounds. */
opd_status call_check_bounds(const opd_call *call, opd_error *error);

/* Prepares, binds, runs and frees, for a call with all its tensors. Packed inputs are contiguous.
 */
opd_status call_once(opd_call *call, opd_error *error);

#endif
