#include "daemon/engine/runtime/weight_key.h"

enum {
    LEAST_SHARED_BYTES = 32 << 10 /* less is packed as quickly as a file is mapped */
};

static size_t stored_bytes(const struct constant *constant)
{
    return constant->source ? stored_bytes(constant->source)
                            : (constant->store ? constant->bytes : 0);
}

static bool add_constant(struct digest *key, const opd_value *value)
{
    struct digest contents;

    if (!constant_digest(value_of(value)->constant, &contents)) {
        return false;
    }
    digest_add(key, &contents, sizeof contents);
    digest_add(key, value->shape, (size_t)value->rank * sizeof *value->shape);
    digest_add_number(key, value->dtype);
    return true;
}

static bool add_attribute(struct digest *key, const opd_attribute *attribute)
{
    digest_add_text(key, attribute->name);
    switch (attribute->type) {
    case OPD_ATTRIBUTE_TENSOR:
        return add_constant(key, attribute->tensor);
    case OPD_ATTRIBUTE_INT:
    case OPD_ATTRIBUTE_INTS:
        digest_add(key, attribute->ints, attribute->count * sizeof *attribute->ints);
        return true;
    case OPD_ATTRIBUTE_FLOAT:
    case OPD_ATTRIBUTE_FLOATS:
        digest_add(key, attribute->floats, attribute->count * sizeof *attribute->floats);
        return true;
    default:
        for (size_t i = 0; i < attribute->count; i++) {
            digest_add_text(key, attribute->strings[i]);
        }
        return true;
    }
}

/* Says where a value comes from: the region's inputs are counted first, and then its nodes. */
static size_t find_source(const opd_region *region, const opd_value *value)
{
    size_t at = 0;

    while (at < region->input_count && region->inputs[at] != value) {
        at++;
    }
    for (size_t i = 0; at == region->input_count + i && i < region->node_count; i++) {
        at += region->nodes[i] != value->producer;
    }
    return at;
}

static bool add_node(struct digest *key, const opd_region *region, const struct node *node)
{
    uint64_t numbers[] = {node->origin, (uint64_t)node->base.opset, node->base.attribute_count,
                          node->base.input_count};
    bool added = true;

    digest_add_text(key, node->base.domain);
    digest_add_text(key, node->base.op);
    digest_add(key, numbers, sizeof numbers);
    for (size_t i = 0; added && i < node->base.attribute_count; i++) {
        added = add_attribute(key, node->base.attributes[i]);
    }
    for (size_t i = 0; added && i < node->base.input_count; i++) {
        const opd_value *input = node->inputs[i];

        digest_add_number(key, input ? find_source(region, input) : SIZE_MAX);
        digest_add_number(key, input ? input->dtype : OPD_DTYPE_NONE);
        if (input && value_of(input)->constant && !node_needs_value(node, i)) {
            added = add_constant(key, input);
        }
    }
    return added;
}

bool weight_key_of_packing(struct digest *key, const opd_call *call)
{
    const struct kernel *kernel = (const struct kernel *)call->kernel;
    const opd_region *region = call->region;
    uint64_t numbers[] = {call->variant, call->precision, call->options, region->tag,
                          call->host->cpu_features};
    size_t bytes = 0;

    for (size_t i = 0; i < call->input_count; i++) {
        bytes += call_packs(call, i) ? stored_bytes(value_of(region->inputs[i])->constant) : 0;
    }
    bool added = (kernel->table.flags & OPD_KERNEL_FLAT) && !kernel->on_device &&
                 digest_is_set(&kernel->plugin->build) && bytes >= LEAST_SHARED_BYTES;
    *key = kernel->plugin->build;
    digest_add_text(key, PACKAGE_VERSION);
    digest_add_text(key, kernel->table.name);
    digest_add(key, numbers, sizeof numbers);
    digest_add(key, call->host->cache_bytes, sizeof call->host->cache_bytes);
    for (size_t i = 0; added && i < region->node_count; i++) {
        added = add_node(key, region, node_of(region->nodes[i]));
    }
    return added;
}

bool weight_key_of_constant(struct digest *key, const struct plan_slot *slot)
{
    opd_tensor tensor = slot_tensor(slot);

    *key = (struct digest){0};
    digest_add_text(key, PACKAGE_VERSION);
    digest_add_number(key, tensor.dtype);
    digest_add(key, tensor.strides, (size_t)tensor.rank * sizeof *tensor.strides);
    return stored_bytes(slot->value->constant) >= LEAST_SHARED_BYTES &&
           add_constant(key, &slot->value->base);
}
