/* Operators that pass a float32 tensor through, and misbehave on cue.
 *
 *   Gate  waits while the file `path` exists, after creating `path`.entered
 *   Door  is a Gate that lets a first element of 0 pass, as that of a warm-up is
 *   Wall  is a Door that is priced as a long step
 *   Nap   sleeps for 25 ms in each run
 *   Trap  aborts on an element equal to 666
 *   Mine  aborts when its model is loaded */
#include <fcntl.h>
#include <limits.h>
#include <opd/plugin.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define DOMAIN "test.faults"

static _Noreturn void crash(void)
{
    (void)prctl(PR_SET_DUMPABLE, 0);
    abort();
}

static opd_status infer_same(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    (void)error;
    outputs[0]->dtype = node->inputs[0]->dtype;
    outputs[0]->rank = node->inputs[0]->rank;
    memcpy(outputs[0]->shape, node->inputs[0]->shape, sizeof outputs[0]->shape);
    return OPD_OK;
}

static opd_status infer_mine(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    (void)node;
    (void)outputs;
    (void)error;
    crash();
}

static bool batch_same(const opd_node *node, int64_t samples, const opd_batch *inputs,
                       opd_batch *outputs)
{
    (void)node;
    (void)samples;
    outputs[0] = inputs[0];
    return true;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    estimate->cost = strcmp(call->kernel->op, "Wall") == 0 ? 1e8 : 1;
    return OPD_OK;
}

static size_t count_of(const opd_call *call)
{
    return (size_t)opd_shape_count(call->inputs[0]->rank, call->inputs[0]->shape);
}

static opd_status pass_through(const opd_call *call)
{
    memcpy(call->outputs[0]->data, call->inputs[0]->data, count_of(call) * sizeof(float));
    return OPD_OK;
}

static opd_status run_gate(const opd_call *call, opd_error *error)
{
    const char *path = call->node->attributes[0]->strings[0];
    char entered[PATH_MAX];

    if (access(path, F_OK) == 0) {
        (void)snprintf(entered, sizeof entered, "%s.entered", path);
        int descriptor = open(entered, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (descriptor < 0) {
            return OPD_FAIL(error, OPD_INTERNAL, "cannot create %s", entered);
        }
        (void)close(descriptor);
    }
    while (access(path, F_OK) == 0) {
        (void)usleep(2000);
    }
    return pass_through(call);
}

static opd_status run_door(const opd_call *call, opd_error *error)
{
    const float *elements = call->inputs[0]->data;

    return count_of(call) > 0 && elements[0] != 0 ? run_gate(call, error) : pass_through(call);
}

static opd_status run_nap(const opd_call *call, opd_error *error)
{
    (void)error;
    (void)usleep(25000);
    return pass_through(call);
}

static opd_status run_trap(const opd_call *call, opd_error *error)
{
    const float *elements = call->inputs[0]->data;

    (void)error;
    for (size_t i = 0; i < count_of(call); i++) {
        if (elements[i] == 666) {
            crash();
        }
    }
    return pass_through(call);
}

static const opd_attribute_rule gate_attributes[] = {{"path", OPD_ATTRIBUTE_STRING, true}, {0}};
static const opd_attribute_rule no_attributes[] = {{0}};
static const opd_operand floats = {.dtypes = OPD_BIT(OPD_FLOAT32), .layout = OPD_LAYOUT_SHARED};
static const opd_signature signature = {&floats, 1, &floats, 1};

#define OPERATOR(op, rules, infer_function)                                                        \
    {                                                                                              \
        .size = sizeof(opd_operator), .domain = DOMAIN, .name = (op), .first_opset = 1,            \
        .min_inputs = 1, .max_inputs = 1, .min_outputs = 1, .max_outputs = 1,                      \
        .attributes = (rules), .infer = (infer_function), .batch = batch_same,                     \
    }

#define KERNEL(operator_name, run_function)                                                        \
    {                                                                                              \
        .size = sizeof(opd_kernel), .name = "copy", .domain = DOMAIN, .op = (operator_name),       \
        .signatures = &signature, .signature_count = 1, .supports = supports,                      \
        .run = (run_function),                                                                     \
    }

static const opd_operator operators[] = {
    OPERATOR("Gate", gate_attributes, infer_same), OPERATOR("Door", gate_attributes, infer_same),
    OPERATOR("Nap", no_attributes, infer_same),    OPERATOR("Trap", no_attributes, infer_same),
    OPERATOR("Mine", no_attributes, infer_mine),   OPERATOR("Wall", gate_attributes, infer_same),
};

static const opd_kernel kernels[] = {
    KERNEL("Gate", run_gate), KERNEL("Door", run_door), KERNEL("Nap", run_nap),
    KERNEL("Trap", run_trap), KERNEL("Mine", run_trap), KERNEL("Wall", run_door),
};

const opd_plugin *opd_plugin_entry(const opd_host *host)
{
    static const opd_table table = {sizeof table, operators, 6, kernels, 6};
    static const opd_table *const tables[] = {&table, NULL};
    static const opd_plugin plugin = {
        .size = sizeof plugin,
        .abi_version = OPD_ABI_VERSION,
        .name = "faults",
        .version = PACKAGE_VERSION,
        .tables = tables,
    };

    (void)host;
    return &plugin;
}
