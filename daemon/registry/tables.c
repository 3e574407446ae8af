#include "daemon/registry/tables.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

/* The sizes in revision 0. No plugin has smaller structs. */
#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))
#define LEAST_PLUGIN END_OF(opd_plugin, driver)
#define LEAST_DRIVER END_OF(opd_driver, recording_free)
#define LEAST_TABLE END_OF(opd_table, kernel_count)
#define LEAST_OPERATOR END_OF(opd_operator, place)
#define LEAST_KERNEL END_OF(opd_kernel, run)

#if SIZE_MAX == UINT64_MAX
_Static_assert(LEAST_PLUGIN == 72 && LEAST_TABLE == 40, "released structs only grow at their end");
_Static_assert(LEAST_OPERATOR == 104 && LEAST_KERNEL == 136 && LEAST_DRIVER == 184, "as above");
_Static_assert(END_OF(opd_host, device_index) == 100, "as above");
_Static_assert(END_OF(opd_call, output_alignments) == 144, "as above");
_Static_assert(END_OF(opd_device_facts, launch_cost) == 288, "as above");
_Static_assert(END_OF(opd_value, consumer_count) == 120, "as above");
_Static_assert(END_OF(opd_node, attribute_count) == 88 && END_OF(opd_region, tag) == 56,
               "as above");
_Static_assert(sizeof(opd_operand) == 32 && sizeof(opd_signature) == 32, "these lie in arrays");
_Static_assert(sizeof(opd_attribute_rule) == 16 && sizeof(opd_batch) == 16, "as above");
_Static_assert(sizeof(opd_tensor) == 152 && sizeof(opd_error) == 2048, "callers allocate these");
#endif

#define HELD_DTYPES (OPD_BIT(OPD_FLOAT32) | OPD_BIT(OPD_FLOAT16) | OPD_BIT(OPD_BFLOAT16))

#define REFUSE(error, ...) OPD_FAIL(error, OPD_INVALID_ARGUMENT, __VA_ARGS__)

enum {
    LARGEST_STRUCT = 4096,
    LONGEST_ARRAY = 1 << 16
};

/* Copies element `index` of an array whose elements start with their size. */
static opd_status read_sized(void *to, size_t size, size_t least, const void *array, size_t index,
                             const char *what, opd_error *error)
{
    size_t stride;

    memcpy(&stride, array, sizeof stride);
    if (stride < least || stride > LARGEST_STRUCT) {
        return REFUSE(error, "the size field of an %s is %zu; set it to sizeof(%s)", what, stride,
                      what);
    }
    memset(to, 0, size);
    memcpy(to, (const char *)array + index * stride, size_min(stride, size));
    return OPD_OK;
}

static opd_status check_operator(opd_operator *table, opd_error *error)
{
    table->domain = plain_domain(table->domain);
    table->last_opset = table->last_opset ? table->last_opset : OPD_OPSET_NEWEST;
    if (!table->name || !table->name[0] || !table->infer) {
        return REFUSE(error, "an operator lacks its name or its infer function");
    }
    if (table->first_opset > table->last_opset || table->min_inputs > table->max_inputs ||
        table->min_outputs > table->max_outputs || table->max_outputs == 0) {
        return REFUSE(error, "operator %s has an empty range of opsets, inputs or outputs",
                      table->name);
    }
    if ((table->view && table->min_inputs == 0) || (table->place && table->max_outputs != 1)) {
        return REFUSE(error, "operator %s: view needs an input, and place one output", table->name);
    }
    for (const opd_attribute_rule *rule = table->attributes; rule && rule->name; rule++) {
        if (rule->type < OPD_ATTRIBUTE_INT || rule->type > OPD_ATTRIBUTE_STRINGS) {
            return REFUSE(error, "operator %s: attribute %s has no type", table->name, rule->name);
        }
    }
    return OPD_OK;
}

static bool is_explicit_order(const opd_operand *operand)
{
    uint32_t seen = 0;

    if (__builtin_popcount(operand->ranks) != 1 || operand->ranks > OPD_BIT(OPD_MAX_RANK)) {
        return false;
    }
    for (int i = 0; i < __builtin_ctz(operand->ranks); i++) {
        seen |= OPD_BIT(operand->order[i] & 31);
    }
    return seen == operand->ranks - 1;
}

static opd_status check_operands(const opd_operand *operands, size_t count, opd_error *error)
{
    if (count > LONGEST_ARRAY || (count > 0 && !operands)) {
        return REFUSE(error, "a list of operands is missing");
    }
    for (size_t i = 0; i < count; i++) {
        const opd_operand *operand = &operands[i];

        if (!operand->dtypes) {
            return REFUSE(error, "operand %zu takes no dtype", i);
        }
        if (operand->held && !(operand->held & HELD_DTYPES)) {
            return REFUSE(error, "operand %zu is held in none of float32, float16 and bfloat16", i);
        }
        if (operand->layout > OPD_LAYOUT_EXPLICIT || operand->density > OPD_STRIDED) {
            return REFUSE(error, "operand %zu has an unknown layout or density", i);
        }
        if (operand->layout == OPD_LAYOUT_EXPLICIT && !is_explicit_order(operand)) {
            return REFUSE(error, "operand %zu needs one rank, and an order of that rank's axes", i);
        }
    }
    return OPD_OK;
}

static opd_status check_kernel(opd_kernel *table, opd_error *error)
{
    table->domain = plain_domain(table->domain);
    if (!table->name || !table->op || !table->supports || !table->run) {
        return REFUSE(error, "a kernel lacks its name, op, supports or run");
    }
    if (!table->signatures || table->signature_count - 1 >= LONGEST_ARRAY) {
        return REFUSE(error, "kernel %s of %s has no signature", table->name, table->op);
    }
    for (size_t i = 0; i < table->signature_count; i++) {
        const opd_signature *signature = &table->signatures[i];

        if (signature->output_count == 0) {
            return REFUSE(error, "kernel %s of %s has no output", table->name, table->op);
        }
        if (check_operands(signature->inputs, signature->input_count, error) ||
            check_operands(signature->outputs, signature->output_count, error)) {
            return error_prefix(error, "kernel %s of %s, signature %zu: ", table->name, table->op,
                                i);
        }
    }
    return OPD_OK;
}

static opd_status read_table(struct tables *tables, const struct plugin *plugin,
                             const opd_table *table, opd_error *error)
{
    for (size_t i = 0; i < table->operator_count; i++) {
        struct declaration *entry = &tables->declarations[tables->declaration_count++];

        entry->plugin = plugin;
        if (read_sized(&entry->table, sizeof entry->table, LEAST_OPERATOR, table->operators, i,
                       "opd_operator", error) ||
            check_operator(&entry->table, error)) {
            return error->status;
        }
    }
    for (size_t i = 0; i < table->kernel_count; i++) {
        struct kernel *entry = &tables->kernels[tables->kernel_count++];

        entry->plugin = plugin;
        if (read_sized(&entry->table, sizeof entry->table, LEAST_KERNEL, table->kernels, i,
                       "opd_kernel", error) ||
            check_kernel(&entry->table, error)) {
            return error->status;
        }
        entry->table.flags |= plugin->table.kernel_flags;
    }
    return OPD_OK;
}

static opd_status read_plugin(opd_plugin *plugin, const opd_plugin *source, opd_error *error)
{
    opd_plugin table;

    if (!source) {
        return REFUSE(error, "opd_plugin_entry returned NULL");
    }
    if (source->abi_version != OPD_ABI_VERSION) {
        return REFUSE(error, "it was built for plugin ABI %u, and this worker has ABI %d",
                      source->abi_version, OPD_ABI_VERSION);
    }
    if (read_sized(&table, sizeof table, LEAST_PLUGIN, source, 0, "opd_plugin", error)) {
        return error->status;
    }
    if (!table.name || !table.name[0] || !table.tables) {
        return REFUSE(error, "it lacks its name or its tables");
    }
    table.version = table.version ? table.version : "";
    table.device = table.device ? table.device : "cpu";
    *plugin = table;
    return OPD_OK;
}

static opd_status read_driver(struct plugin *plugin, opd_error *error)
{
    const opd_driver *source = plugin->table.driver;
    opd_driver *driver = &plugin->driver;

    if (!source) {
        return OPD_OK;
    }
    plugin->table.driver = driver;
    if (read_sized(driver, sizeof *driver, LEAST_DRIVER, source, 0, "opd_driver", error)) {
        return error->status;
    }
    if (!plugin_has_device(plugin)) {
        return REFUSE(error, "it has a driver, but names no device");
    }
    if (!driver->open || !driver->close || !driver->is_lost || !driver->allocate || !driver->free ||
        !driver->stream_new || !driver->stream_free || !driver->stream_finish ||
        !driver->stream_await || !driver->event_new || !driver->event_free || !driver->event_mark ||
        !driver->event_finish || !driver->event_interval || !driver->upload || !driver->download ||
        !driver->move) {
        return REFUSE(error, "its driver lacks a function that is not optional");
    }
    int missing =
        !driver->record_begin + !driver->record_end + !driver->replay + !driver->recording_free;
    if (missing % 4 != 0) {
        return REFUSE(error, "its driver has only some of the four functions for recordings");
    }
    return OPD_OK;
}

opd_status tables_read(struct tables *tables, struct plugin *plugin, const opd_plugin *source,
                       struct pool *pool, opd_error *error)
{
    size_t operators = 0;
    size_t kernels = 0;

    *tables = (struct tables){0};
    if (read_plugin(&plugin->table, source, error) || read_driver(plugin, error)) {
        return error->status;
    }
    for (const opd_table *const *table = plugin->table.tables; *table; table++) {
        if ((*table)->size < LEAST_TABLE) {
            return REFUSE(error, "the size field of an opd_table is not sizeof(opd_table)");
        }
        if ((*table)->operator_count > ((*table)->operators ? LONGEST_ARRAY : 0) ||
            (*table)->kernel_count > ((*table)->kernels ? LONGEST_ARRAY : 0)) {
            return REFUSE(error, "a table counts operators or kernels that it does not have");
        }
        operators += (*table)->operator_count;
        kernels += (*table)->kernel_count;
    }
    tables->declarations = pool_allocate(pool, operators, sizeof *tables->declarations);
    tables->kernels = pool_allocate(pool, kernels, sizeof *tables->kernels);
    if (!tables->declarations || !tables->kernels) {
        return FAIL_NO_MEMORY(error);
    }
    for (const opd_table *const *table = plugin->table.tables; *table; table++) {
        if (read_table(tables, plugin, *table, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}
