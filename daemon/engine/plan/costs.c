#include "daemon/engine/plan/costs.h"

#define HOST_RATE 16.0 /* bytes a nanosecond */

/* A conversion reads and writes each byte at about two thirds of that. */
#define COPY_COST_PER_BYTE 0.1875

/* These send a near tie to the plan with fewer steps, conversions and casts. */
#define CALL_COST 100.0
#define CONVERSION_PENALTY 2000.0
#define CAST_PENALTY 500.0

#define REPACK_COST_PER_BYTE 1.0
#define WINOGRAD_REPACK_FACTOR 4.0

/* Winograd's packings are up to four times as large as the weights. When memory is short, it is
 * charged its time once more for each this many bytes of weights. That leaves it the early layers,
 * where it gains as much for little memory, and does not depend on the batch size. */
#define SMALL_WEIGHTS_BYTES (512 * 1024.0)

/* A node on the host leaves the device idle and cuts its recording in two. The charge is more than
 * a launch, so the smallest graph still goes to the device, and less than a round trip, so a cheap
 * step between two that need the host stays there. */
#define STALL_COST 15000.0
#define TRANSFER_LATENCY 10000.0

static double packing_cost(const struct policy *policy, const struct candidate *candidate)
{
    const opd_region *region = candidate->region;
    double bytes = 0;
    bool varies = false;

    for (size_t i = 0; i < region->input_count; i++) {
        if (region->inputs[i] &&
            (signature_input(candidate->signature, i)->flags & OPD_OPERAND_PACKED)) {
            bytes += (double)value_bytes(value_of(region->inputs[i]));
            varies |= !(region->inputs[i]->flags & OPD_VALUE_CONSTANT);
        }
    }
    bool expands = candidate->kernel->table.flags & OPD_KERNEL_WINOGRAD;
    if (varies) {
        return bytes * REPACK_COST_PER_BYTE * (expands ? WINOGRAD_REPACK_FACTOR : 1);
    }
    return expands && policy->small_weights ? candidate->estimate.cost * bytes / SMALL_WEIGHTS_BYTES
                                            : 0;
}

/* The request asked for the device, so the host gains nothing by fusing nodes, nor by sparing the
 * graph's inputs and outputs their way across. */
static double stall_cost(const struct policy *policy, const opd_region *region)
{
    const opd_node *last = &region_last(region)->base;
    double cost = STALL_COST * (double)region->node_count;

    for (size_t i = 0; i < region->input_count; i++) {
        const struct value *input = value_of(region->inputs[i]);

        if (input && !input->constant && !input->base.producer) {
            cost += transfer_cost(policy, input, STORAGE_PLAIN);
        }
    }
    for (size_t i = 0; i < last->output_count; i++) {
        if (last->outputs[i]->flags & OPD_VALUE_OUTPUT) {
            cost += transfer_cost(policy, value_of(last->outputs[i]), STORAGE_PLAIN);
        }
    }
    return cost;
}

double traffic_cost(const struct policy *policy, unsigned storage, size_t bytes)
{
    return (double)bytes /
           (storage & STORAGE_DEVICE ? policy->device->facts.memory_rate : HOST_RATE);
}

double candidate_cost(const struct policy *policy, const struct candidate *candidate)
{
    const struct value *output = node_out(region_last(candidate->region), 0);

    if (candidate->action == ACTION_VIEW) {
        return 0;
    }
    /* A place is priced as a copy, although its inputs may turn out to be there already. */
    double cost = candidate->action == ACTION_PLACE
                      ? traffic_cost(policy, candidate->storage,
                                     2 * storage_bytes(output, candidate->storage))
                      : candidate->estimate.cost + CALL_COST + packing_cost(policy, candidate);
    if (!policy->device) {
        return cost;
    }
    return cost + (candidate->storage & STORAGE_DEVICE ? policy->device->facts.launch_cost
                                                       : stall_cost(policy, candidate->region));
}

double wrong_order_cost(const struct policy *policy, const struct value *value, unsigned storage)
{
    return traffic_cost(policy, storage, storage_bytes(value, storage)) * HOST_RATE *
           COPY_COST_PER_BYTE;
}

double conversion_cost(const struct value *value)
{
    return (double)value_bytes(value) * COPY_COST_PER_BYTE + CONVERSION_PENALTY;
}

double move_cost(const struct policy *policy, const struct value *value, unsigned from, unsigned to,
                 bool rearranges)
{
    size_t bytes = storage_bytes(value, from) + storage_bytes(value, to);
    double penalty = rearranges ? CONVERSION_PENALTY : CAST_PENALTY;

    if (to & STORAGE_DEVICE) {
        return traffic_cost(policy, to, bytes) + policy->device->facts.launch_cost + penalty;
    }
    return (rearranges ? (double)bytes / 2 * COPY_COST_PER_BYTE : traffic_cost(policy, to, bytes)) +
           penalty;
}

double transfer_cost(const struct policy *policy, const struct value *value, unsigned storage)
{
    return (double)storage_bytes(value, storage) / policy->device->facts.link_rate +
           TRANSFER_LATENCY;
}

double edge_cost(const struct policy *policy, const struct value *value, unsigned storage,
                 bool rearranges)
{
    double cost = rearranges ? conversion_cost(value) : 0;

    if (storage & STORAGE_DEVICE) {
        cost += (double)storage_bytes(value, storage) / policy->device->facts.link_rate;
    }
    return cost + (storage & STORAGE_NARROW ? CAST_PENALTY : 0);
}
