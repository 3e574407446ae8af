#include "client/opctl/io/inputs.h"

#include "client/opctl/io/files.h"
#include "client/opctl/io/hints.h"
#include "client/opctl/io/synthetic_inputs.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/axes.h"
#include "client/opctl/util/report.h"
#include "proto/util/text.h"

#include <string.h>

static struct opctl_inputs inputs_make(size_t count)
{
    struct opctl_inputs inputs = {
        .names = {count, arena_array(count, sizeof *inputs.names.items)},
        .items = arena_array(count, sizeof *inputs.items),
    };

    for (size_t i = 0; i < count; i++) {
        inputs.items[i].defaults = "";
    }
    return inputs;
}

static struct assignment assign_option(const struct opctl_inputs *inputs, const struct cli *cli,
                                       enum option_id id)
{
    return assign(&cli->options->values[id], &inputs->names, "input");
}

static void convert(opd_tensor *tensor, opd_format format, const char *name)
{
    opd_status status;
    bool copied = false;
    opd_error error;

    if (tensor->data) {
        status = opd_tensor_contiguous(tensor, tensor, format, &copied, &error);
    } else {
        status = opd_tensor_init(tensor, NULL, tensor->dtype, tensor->rank, tensor->shape, format,
                                 &error);
    }
    fail_unless_ok(status, &error, arena_text("input \"%s\"", name));
    if (copied) {
        arena_adopt(tensor->data);
    }
}

static opd_format parse_format(const char *text)
{
    opd_format format = opd_format_from_name(text);

    if (format < OPD_CONTIGUOUS) {
        fail_usage("--format is \"%s\"; expected contiguous, column_major, channels_last, "
                   "channels_last_1d or channels_last_3d%s",
                   text, strchr(text, '_') ? "" : "; for the order of a file's axes, use --axes");
    }
    return format;
}

/* A value without a name goes to the inputs whose rank it fits, and must fit one. */
static void apply_axes(struct opctl_inputs *inputs, const struct cli *cli)
{
    struct assignment axes = assign_option(inputs, cli, OPTION_AXES);
    bool used = axes.unnamed.count == 0;
    const char *shapes = "";

    for (size_t i = 0; i < inputs->names.count; i++) {
        struct opctl_input *input = &inputs->items[i];
        const char *text = assigned(&axes, i);

        if (text && input->from_file && !input->image && input->tensor.rank == axes_count(text)) {
            input->tensor = axes_to_logical(&input->tensor, text);
            used |= !axes.named[i];
        } else if (axes.named[i]) {
            fail(OPD_INVALID_ARGUMENT, "--axes %s: input \"%s\" has no file of %d axes", text,
                 inputs->names.items[i], axes_count(text));
        } else if (input->from_file && !input->image) {
            shapes = arena_join(
                shapes, ", ",
                arena_text("%s", list_text(input->tensor.rank, input->tensor.shape).text));
        }
    }
    if (!used) {
        const char *text = axes.unnamed.items[axes.unnamed.count - 1];

        fail(OPD_INVALID_ARGUMENT, "--axes %s: no file has %d axes; their shapes are: %s", text,
             axes_count(text), shapes[0] != '\0' ? shapes : "none");
    }
}

static void apply_formats(struct opctl_inputs *inputs, const struct cli *cli)
{
    struct assignment formats = assign_option(inputs, cli, OPTION_FORMAT);
    size_t first_misfit = SIZE_MAX;
    bool used = false;

    for (size_t i = 0; i < inputs->names.count; i++) {
        opd_tensor *tensor = &inputs->items[i].tensor;
        const char *text = assigned(&formats, i);

        if (text && inputs->items[i].image && (formats.named[i] || inputs->names.count == 1)) {
            fail_usage("--format is for tensors, and input \"%s\" is an image",
                       inputs->names.items[i]);
        }
        if (!text || tensor->dtype == OPD_DTYPE_NONE || inputs->items[i].image) {
            continue;
        }
        if (formats.named[i] || opd_format_fits(parse_format(text), tensor->rank)) {
            convert(tensor, parse_format(text), inputs->names.items[i]);
            used |= !formats.named[i];
        } else if (first_misfit == SIZE_MAX) {
            first_misfit = i;
        }
    }
    if (!used && first_misfit != SIZE_MAX) { /* fails, and says which formats would fit */
        convert(&inputs->items[first_misfit].tensor, parse_format(assigned(&formats, first_misfit)),
                inputs->names.items[first_misfit]);
    }
}

static void read_files(struct opctl_inputs *inputs, const struct cli *cli)
{
    struct assignment files = assign(&cli->operands, &inputs->names, "input");
    size_t next = 0;

    for (size_t i = 0; i < inputs->names.count; i++) {
        if (files.named[i]) {
            file_load_input(files.named[i], true, &inputs->items[i]);
        } else if (next < files.unnamed.count) {
            file_load_input(files.unnamed.items[next++], true, &inputs->items[i]);
        }
    }
    if (next < files.unnamed.count) {
        fail(OPD_INVALID_ARGUMENT, "no input is left for %s; the inputs of \"%s\" are: %s",
             files.unnamed.items[next], cli->subject, words_text(&inputs->names));
    }
}

/* A shape without a name goes to the one input that has none, or to those of its rank. */
static void apply_shapes(struct opctl_inputs *inputs, const struct cli *cli, const json_t *ports)
{
    struct assignment shapes = assign_option(inputs, cli, OPTION_SHAPE);
    bool used = shapes.unnamed.count == 0;

    for (size_t i = 0; i < inputs->names.count; i++) {
        const json_t *port = json_array_get(ports, i);
        const char *text = assigned(&shapes, i);
        struct opctl_input *input = &inputs->items[i];

        if (shapes.named[i] && input->from_file) {
            fail_usage("input \"%s\" has both a file and a --shape", inputs->names.items[i]);
        }
        if (!text || input->from_file) {
            continue;
        }
        opd_tensor tensor = synthetic_from_shape(port, text);
        const json_t *declared = json_object_get(port, "shape");
        if (shapes.named[i] || inputs->names.count == 1 || !json_is_array(declared) ||
            json_array_size(declared) == (size_t)tensor.rank) {
            check_shape_order(port, &tensor);
            input->tensor = tensor;
            used |= !shapes.named[i];
        }
    }
    if (!used) {
        fail(OPD_INVALID_ARGUMENT, "--shape %s fits no input that lacks a file; the inputs are: %s",
             words_text(&shapes.unnamed), words_text(&inputs->names));
    }
}

static void make_missing_inputs(struct opctl_inputs *inputs, const json_t *ports,
                                enum missing_input missing)
{
    json_auto_t *sizes = json_object();

    for (size_t i = 0; i < inputs->names.count; i++) {
        if (!inputs->items[i].image) {
            synthetic_learn_sizes(sizes, json_array_get(ports, i), &inputs->items[i].tensor);
        }
    }
    for (size_t i = 0; i < inputs->names.count; i++) {
        struct opctl_input *input = &inputs->items[i];

        if (input->from_file) {
            continue;
        }
        if (missing == MISSING_FAILS) {
            fail(OPD_INVALID_ARGUMENT, "input \"%s\" needs a .npy file of %s %s",
                 inputs->names.items[i], field_text(json_array_get(ports, i), "dtype"),
                 field_shape(json_array_get(ports, i), "shape"));
        }
        if (input->tensor.dtype == OPD_DTYPE_NONE) {
            input->tensor = synthetic_from_port(json_array_get(ports, i), sizes, &input->defaults);
        }
        if (missing == MISSING_IS_RANDOM) {
            synthetic_fill(&input->tensor);
        }
    }
}

struct opctl_inputs inputs_for_model(struct cli *cli, enum missing_input missing)
{
    json_auto_t *description = daemon_ask(cli, model_request(cli, "describe"));
    const json_t *ports = json_object_get(description, "inputs");
    struct opctl_inputs inputs = inputs_make(json_array_size(ports));

    for (size_t i = 0; i < inputs.names.count; i++) {
        inputs.names.items[i] = field_text(json_array_get(ports, i), "name");
    }
    read_files(&inputs, cli);
    apply_axes(&inputs, cli);
    apply_shapes(&inputs, cli, ports);
    make_missing_inputs(&inputs, ports, missing);
    apply_formats(&inputs, cli);
    cli->hint = hint_for_model(&inputs, cli, ports);
    return inputs;
}

struct opctl_inputs inputs_for_operator(struct cli *cli)
{
    struct opctl_inputs inputs = inputs_make(cli->operands.count);

    for (size_t i = 0; i < inputs.names.count; i++) {
        const char *word = cli->operands.items[i];

        inputs.names.items[i] = arena_text("%zu", i);
        if (word[0] == '[') {
            inputs.items[i].tensor = synthetic_from_list(word);
        } else if (word[0] != '\0' && strcmp(word, "nil") != 0) {
            file_load_input(word, false, &inputs.items[i]);
        }
    }
    apply_axes(&inputs, cli);
    apply_formats(&inputs, cli);
    cli->hint = hint_for_operator(&inputs, cli);
    return inputs;
}

struct opctl_inputs inputs_in_format(const struct opctl_inputs *inputs, opd_format format)
{
    struct opctl_inputs copy = inputs_make(inputs->names.count);

    copy.names = inputs->names;
    for (size_t i = 0; i < inputs->names.count; i++) {
        copy.items[i] = inputs->items[i];
        if (!copy.items[i].image && opd_format_fits(format, copy.items[i].tensor.rank)) {
            convert(&copy.items[i].tensor, format, inputs->names.items[i]);
        }
    }
    return copy;
}

opd_request *inputs_request(const struct opctl_inputs *inputs, const struct cli *cli,
                            const char *method)
{
    opd_request *request = model_request(cli, method);

    add_run_options(cli, request);
    for (size_t i = 0; i < inputs->names.count; i++) {
        const struct opctl_input *input = &inputs->items[i];

        if (input->image) {
            opd_request_add_image(request, inputs->names.items[i], input->image, input->image_size,
                                  NULL, 0);
        } else {
            opd_request_add_input(request, inputs->names.items[i], &input->tensor);
        }
    }
    if (inputs->names.count == 0) {
        opd_request_begin_map(request, "inputs");
        opd_request_end(request);
    }
    return request;
}
