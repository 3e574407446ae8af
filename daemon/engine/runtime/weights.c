#include "daemon/engine/runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/graph/move.h"
#include "daemon/engine/runtime/device_state.h"
#include "daemon/engine/runtime/weight_key.h"

struct weight {
    size_t references;
    void *data;
    struct weight_mapping *mapping; /* if the data lies in the cache */
    size_t private_bytes;

    /* Of a packing. */
    const opd_host *host;
    const opd_kernel *kernel;
    pthread_mutex_t lock;

    /* Of a constant. */
    struct constant *pinned;     /* if the data is this constant's own */
    const struct device *device; /* if it lies there */

    size_t key_bytes;
    uint64_t key[]; /* starts with the kernel's address, which is 0 for a constant */
};

struct constant_key {
    uint64_t kernel;
    uint64_t serial;
    int64_t shape[OPD_MAX_RANK];
    struct order order;
    uint32_t dtype;
    uint32_t storage;
};

static struct weight *new_weight(size_t key_bytes)
{
    struct weight *weight = malloc(sizeof *weight + key_bytes);

    if (weight) {
        *weight = (struct weight){
            .references = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .key_bytes = key_bytes};
    }
    return weight;
}

static void free_own_data(const struct weight *weight)
{
    if (weight->kernel) {
        if (weight->kernel->prepare && weight->kernel->release) {
            weight->kernel->release(weight->host, weight->data);
        }
    } else if (weight->device) {
        DRIVE(weight->device, free, OPD_MEMORY_DEVICE, weight->data);
    } else if (weight->pinned) {
        constant_unpin(weight->pinned);
        constant_release(weight->pinned);
    } else {
        memory_free(weight->data);
    }
}

static void free_data(const struct weights *weights, const struct weight *weight)
{
    if (weight->mapping) {
        weight_cache_unmap(weights->cache, weight->mapping);
    } else {
        free_own_data(weight);
    }
}

/* Takes NULL. */
static bool use_mapping(const struct weights *weights, struct weight *weight,
                        struct weight_mapping *mapping)
{
    if (mapping) {
        mapping->resident = weights->resident;
        weight->mapping = mapping;
        weight->data = mapping->data;
        weight->private_bytes = 0;
    }
    return mapping;
}

static void move_to_cache(const struct weights *weights, struct weight *weight,
                          const struct digest *key)
{
    struct weight_mapping *mapping =
        weight_cache_add(weights->cache, key, weight->data, memory_size(weight->data));

    if (mapping) {
        free_own_data(weight);
        (void)use_mapping(weights, weight, mapping);
    }
}

static size_t shared_bytes(const struct weight *weight)
{
    return weight->mapping ? weight->mapping->bytes : 0;
}

/* Gives the weight that has the key of `fresh`, if there is one, and then frees `fresh`. */
static bool find_known(const struct weights *weights, struct weight *fresh, struct weight **known)
{
    *known = map_find(&weights->by_key, fresh->key, fresh->key_bytes);
    if (*known) {
        (*known)->references++;
        free(fresh);
    }
    return *known;
}

/* Adds `fresh` to the map, or frees it if `status` says that it could not be made. */
static opd_status add(struct weights *weights, struct weight *fresh, opd_status status,
                      struct weight **weight, opd_error *error)
{
    if (!status && !map_put(&weights->by_key, fresh->key, fresh->key_bytes, fresh)) {
        status = FAIL_NO_MEMORY(error);
    }
    if (status) {
        free_data(weights, fresh);
        free(fresh);
    } else {
        weights->private_bytes += fresh->private_bytes;
        weights->shared_bytes += shared_bytes(fresh);
    }
    *weight = status ? NULL : fresh;
    return status;
}

void weight_release(struct weights *weights, struct weight *weight)
{
    if (weight && --weight->references == 0) {
        map_remove(&weights->by_key, weight->key, weight->key_bytes);
        weights->private_bytes -= weight->private_bytes;
        weights->shared_bytes -= shared_bytes(weight);
        free_data(weights, weight);
        free(weight);
    }
}

void *weight_data(const struct weight *weight)
{
    return weight->data;
}

/* ---- Packings ---- */

/* Small constants are often folded anew for each shape, so they go by their contents. The shape
 * always counts, since a Reshape of a constant shares its bytes. */
static uint64_t identify(const struct node *node, size_t index)
{
    const struct value *input = node_in(node, index);

    if (!input || !input->constant || node_needs_value(node, index)) {
        return 0;
    }
    bool small = opd_shape_count(input->base.rank, input->base.shape) <= OPD_SMALL_CONSTANT;
    return (small ? hash_bytes(input->base.data, value_bytes(input)) : input->constant->serial) +
           hash_bytes(input->base.shape, sizeof input->base.shape) * 3;
}

static struct weight *new_packing(const opd_call *call)
{
    const opd_region *region = call->region;
    size_t words = 3;

    for (size_t i = 0; i < region->node_count; i++) {
        words += 1 + region->nodes[i]->input_count;
    }
    struct weight *packing = new_weight(words * sizeof *packing->key);
    if (!packing) {
        return NULL;
    }
    uint64_t *word = packing->key;
    *word++ = (uintptr_t)call->kernel;
    *word++ = call->variant;
    *word++ = region->tag;
    for (size_t i = 0; i < region->node_count; i++) {
        const struct node *node = node_of(region->nodes[i]);

        *word++ = node->origin;
        for (size_t j = 0; j < node->base.input_count; j++) {
            *word++ = identify(node, j);
        }
    }
    return packing;
}

static struct constant *packed_constant(const opd_call *call, size_t input)
{
    const opd_value *value = call->region->inputs[input];
    struct constant *constant = value_of(value)->constant;

    return operand_takes_integers(signature_input(call->signature, input), value) ? constant->source
                                                                                  : constant;
}

static opd_status prepare(opd_call *call, opd_tensor *tensors, opd_error *error)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < call->input_count; i++) {
        if (call_packs(call, i)) {
            struct constant *constant = packed_constant(call, i);

            status = constant_pin(constant, error);
            tensors[i].data = status ? NULL : constant->data;
        }
    }
    status = status ? status : call_stage(call->kernel->prepare, call, error);
    for (size_t i = 0; i < call->input_count; i++) {
        if (call_packs(call, i) && tensors[i].data) {
            constant_unpin(packed_constant(call, i));
            tensors[i].data = NULL;
        }
    }
    return status;
}

static opd_status make_packing(const struct weights *weights, struct weight *packing,
                               opd_call *call, opd_tensor *tensors, opd_error *error)
{
    struct digest key;
    bool packs = call->kernel->prepare;
    bool shares = packs && weights->cache && weight_key_of_packing(&key, call);

    if (packs &&
        !(shares && use_mapping(weights, packing, weight_cache_find(weights->cache, &key)))) {
        size_t before = memory_balance();
        opd_status status = prepare(call, tensors, error);

        if (status) {
            return status;
        }
        ptrdiff_t kept = (ptrdiff_t)(memory_balance() - before);
        packing->private_bytes = kept > 0 ? (size_t)kept : 0;
        packing->data = call->packing;
    }
    packing->host = call->host;
    packing->kernel = call->kernel;
    if (shares && packing->private_bytes > 0 && packing->data) {
        move_to_cache(weights, packing, &key);
    }
    return OPD_OK;
}

opd_status weight_acquire_packing(struct weights *weights, opd_call *call, opd_tensor *tensors,
                                  struct weight **weight, opd_error *error)
{
    struct weight *fresh = new_packing(call);

    if (!fresh) {
        return FAIL_NO_MEMORY(error);
    }
    if (find_known(weights, fresh, weight)) {
        return OPD_OK;
    }
    return add(weights, fresh, make_packing(weights, fresh, call, tensors, error), weight, error);
}

void weight_lock(struct weight *packing)
{
    if (!(packing->kernel->flags & OPD_KERNEL_REENTRANT)) {
        (void)pthread_mutex_lock(&packing->lock);
    }
}

void weight_unlock(struct weight *packing)
{
    if (!(packing->kernel->flags & OPD_KERNEL_REENTRANT)) {
        (void)pthread_mutex_unlock(&packing->lock);
    }
}

/* ---- Constants ---- */

static opd_status make_on_host(struct weight *weight, const opd_host *host,
                               const struct plan_slot *slot, opd_error *error)
{
    struct constant *constant = slot->value->constant;

    if (constant_pin(constant, error)) {
        return error->status;
    }
    opd_tensor from = value_tensor(slot->value, constant->data);
    opd_tensor to = slot_tensor(slot);
    if (to.dtype == from.dtype && order_equal(slot->order, order_contiguous(from.rank))) {
        weight->data = constant->data;
        weight->pinned = constant_retain(constant);
        return OPD_OK;
    }
    weight->data = to.data = memory_allocate(slot_bytes(slot));
    if (to.data) {
        move_tensor(host, &to, &from);
    }
    constant_unpin(constant);
    return to.data ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status share_on_host(const struct weights *weights, struct weight *weight,
                                const opd_host *host, const struct plan_slot *slot,
                                opd_error *error)
{
    struct digest key;
    bool shares = weights->cache && weight_key_of_constant(&key, slot);

    if (shares && use_mapping(weights, weight, weight_cache_find(weights->cache, &key))) {
        return OPD_OK;
    }
    opd_status status = make_on_host(weight, host, slot, error);

    /* A constant's own data is counted with its graph. */
    weight->private_bytes = weight->pinned ? 0 : slot_bytes(slot);
    if (!status && shares) {
        move_to_cache(weights, weight, &key);
    }
    return status;
}

static opd_status make_on_device(struct weight *weight, const struct device *device,
                                 const struct plan_slot *slot, opd_error *error)
{
    struct weight staged = {0};
    size_t bytes = slot_bytes(slot);
    void *data = NULL;
    opd_status status = make_on_host(&staged, device->host, slot, error);

    if (!status) {
        status =
            DRIVE(device, allocate, OPD_MEMORY_DEVICE, size_add(bytes, OPD_PADDING), &data, error);
    }
    if (!status) {
        weight->data = data;
        weight->device = device;
        status = bytes ? DRIVE(device, upload, NULL, data, staged.data, bytes, error) : OPD_OK;
    }
    free_own_data(&staged);
    return status;
}

opd_status weight_acquire_constant(struct weights *weights, const struct plan_problem *problem,
                                   const struct plan_slot *slot, struct weight **weight,
                                   size_t *bytes, opd_error *error)
{
    const struct value *value = slot->value;
    struct constant_key key = {
        0, value->constant->serial, {0}, slot->order, slot->dtype, slot->storage};
    struct weight *fresh = new_weight(sizeof key);

    if (!fresh) {
        return FAIL_NO_MEMORY(error);
    }
    memcpy(key.shape, value->base.shape, (size_t)value->base.rank * sizeof *key.shape);
    memcpy(fresh->key, &key, sizeof key);
    if (find_known(weights, fresh, weight)) {
        return OPD_OK;
    }
    opd_status status = slot->storage & STORAGE_DEVICE
                            ? make_on_device(fresh, problem->policy.device, slot, error)
                            : share_on_host(weights, fresh, problem->host, slot, error);
    *bytes +=
        sizeof *fresh + sizeof key + (fresh->device ? slot_bytes(slot) : fresh->private_bytes);
    return add(weights, fresh, status, weight, error);
}
