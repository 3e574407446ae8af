#include "daemon/worker/decoders/decoders.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "proto/util/text.h"

#define X(name) &decoder_##name,
static const struct decoder *const decoders[] = {DECODER_LIST(X)};
#undef X

static bool same_name(const char *given, const char *name)
{
    for (;; given++, name++) {
        given += strspn(given, "-_");
        name += strspn(name, "_");
        if (tolower((unsigned char)*given) != *name || !*name) {
            return !*given && !*name;
        }
    }
}

opd_status decoder_find(const char *name, const struct decoder **decoder, opd_error *error)
{
    for (size_t i = 0; i < COUNT_OF(decoders); i++) {
        for (size_t j = 0; j < COUNT_OF(decoders[i]->names) && decoders[i]->names[j]; j++) {
            if (same_name(name, decoders[i]->names[j])) {
                *decoder = decoders[i];
                return OPD_OK;
            }
        }
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown decoder \"%.64s\"; expected", name);
    for (size_t i = 0; i < COUNT_OF(decoders); i++) {
        error_append(error, "%s %s", i ? "," : "", decoders[i]->names[0]);
    }
    return OPD_INVALID_ARGUMENT;
}

static void append_shape(opd_error *error, const struct output_view *output)
{
    error_append(error, " \"%.40s\" [", output->name);
    for (int axis = 0; axis < output->rank; axis++) {
        error_append(error, "%s", axis ? "," : "");
        if (output->shape[axis] == PORT_FREE) {
            error_append(error, "?");
        } else {
            error_append(error, "%" PRId64, output->shape[axis]);
        }
    }
    error_append(error, "]");
}

opd_status decoder_choose_layout(const struct decoder *decoder, const struct decoding *decoding,
                                 const struct box_layout **layout, opd_error *error)
{
    size_t count = 0;

    for (; count < COUNT_OF(decoder->layouts) && decoder->layouts[count]; count++) {
        if (decoder->layouts[count]->fits(decoding)) {
            *layout = decoder->layouts[count];
            return OPD_OK;
        }
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "the decoder %s expects", decoder->names[0]);
    for (size_t i = 0; i < count; i++) {
        error_append(error, "%s %s", i ? ", or" : "", decoder->layouts[i]->shapes);
    }
    if (decoding->task->classes > 0) {
        error_append(error, ", and the labels give C = %" PRId64, decoding->task->classes);
    }
    error_append(error, "; the outputs are");
    for (size_t i = 0; i < decoding->output_count; i++) {
        append_shape(error, &decoding->outputs[i]);
    }
    return OPD_INVALID_ARGUMENT;
}
