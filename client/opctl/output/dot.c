/* Steps are boxes and tensors are edges, both in the colour of their format. */
#include "client/opctl/output/dot.h"

#include "client/opctl/output/steps.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <string.h>

/* Hues that stay apart for colour-blind readers. */
static const struct colour {
    const char *formats; /* the start of their names */
    const char *line;
    const char *fill;
} colours[] = {
    {"channels_last", "#0072b2", "#cce3f0"},
    {"contiguous", "#b87f00", "#faeccc"},
    {"column_major", "#009e73", "#ccece3"},
    {"", "#666666", "#e8e8e8"},
};

struct drawing {
    FILE *out;
    json_t *sources; /* for each tensor's id, the name of the box that makes it */
};

static const struct colour *colour_of(const json_t *tensor)
{
    const char *format = field_text(tensor, "format");
    const struct colour *colour = colours;

    while (strncmp(format, colour->formats, strlen(colour->formats)) != 0) {
        colour++;
    }
    return colour;
}

static const char *quoted(const char *text)
{
    const char *safe = escaped(text);
    char *result = arena_array(strlen(safe) + 1, sizeof "&amp;");
    char *to = result;

    for (; *safe != '\0'; safe++) {
        if (*safe == '"' || *safe == '\\') {
            *to++ = '\\';
        }
        *to++ = *safe;
        if (*safe == '&') {
            to = stpcpy(to, "amp;");
        }
    }
    return result;
}

static void draw_edge(const struct drawing *drawing, const json_t *tensor, const char *box)
{
    const json_t *source = json_object_get(drawing->sources, field_text(tensor, "id"));
    const char *colour = colour_of(tensor)->line;

    if (source) {
        (void)fprintf(drawing->out,
                      "  %s -> %s [label=\" %s\\l %s%s\\l\", color=\"%s\", fontcolor=\"%s\"];\n",
                      json_string_value(source), box, quoted(field_shape(tensor, "shape")),
                      quoted(field_text(tensor, "format")),
                      field_is_true(tensor, "pitched") ? ", pitched" : "", colour, colour);
    }
}

static void note_source(const struct drawing *drawing, const json_t *tensor, const char *box)
{
    json_object_set_new(drawing->sources, field_text(tensor, "id"), json_string(box));
}

static void draw_ports(const struct drawing *drawing, const json_t *plan, const char *side)
{
    FOR_EACH_JSON (tensor, index, json_object_get(plan, side)) {
        const char *box = arena_text("%s%zu", side, index);

        (void)fprintf(drawing->out, "  %s [shape=ellipse, label=\"%s\", fillcolor=\"%s\"];\n", box,
                      quoted(field_text(tensor, "name")), colour_of(tensor)->fill);
        (strcmp(side, "inputs") == 0 ? note_source : draw_edge)(drawing, tensor, box);
    }
}

static void draw_step(const struct drawing *drawing, const json_t *step, size_t number)
{
    const char *box = arena_text("step%zu", number);

    if (field_is_true(step, "conversion")) {
        const char *forcing_op = field_text(json_object_get(step, "forced_by"), "op");

        (void)fprintf(drawing->out,
                      "  %s [shape=octagon, label=\"%zu. Convert %s%s%s\", fillcolor=\"#d55e00\", "
                      "fontcolor=white];\n",
                      box, number, bytes_text(field_int(step, "bytes")),
                      forcing_op[0] != '\0' ? "\\nfor " : "", quoted(forcing_op));
    } else {
        (void)fprintf(drawing->out,
                      "  %s [label=\"%zu. %s\\n%s %s\", tooltip=\"%s\", fillcolor=\"%s\"];\n", box,
                      number, quoted(step_operators(step)), quoted(field_text(step, "plugin")),
                      quoted(field_text(step, "kernel")), quoted(field_text(step, "nodes")),
                      colour_of(step_tensor(step, "outputs"))->fill);
    }
    FOR_EACH_JSON (tensor, index, json_object_get(step, "inputs")) {
        draw_edge(drawing, tensor, box);
    }
    FOR_EACH_JSON (tensor, index, json_object_get(step, "outputs")) {
        note_source(drawing, tensor, box);
    }
}

const char *plan_as_dot(const char *title, const json_t *plan)
{
    json_auto_t *sources = json_object();
    char *text = NULL;
    size_t size;
    struct drawing drawing = {must_have(open_memstream(&text, &size)), sources};

    (void)fprintf(drawing.out,
                  "digraph plan {\n"
                  "  graph [label=\"%s: %s\", labelloc=t, fontname=sans];\n"
                  "  node [shape=box, style=filled, fontname=sans, fontsize=11];\n"
                  "  edge [fontname=sans, fontsize=9, penwidth=2];\n",
                  quoted(title), count_text(field_int(plan, "conversions"), "conversion"));
    draw_ports(&drawing, plan, "inputs");
    FOR_EACH_JSON (step, index, json_object_get(plan, "steps")) {
        if (!field_is_true(step, "later")) {
            draw_step(&drawing, step, index + 1);
        }
    }
    draw_ports(&drawing, plan, "outputs");
    (void)fputs("}\n", drawing.out);
    if (fclose(drawing.out) != 0) {
        fail_out_of_memory();
    }
    return arena_adopt(text);
}
