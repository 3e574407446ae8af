/* What the steps of quantising one model share. */
#ifndef QUANTIZE_QUANTIZER_H
#define QUANTIZE_QUANTIZER_H

#include "daemon/engine/runtime/engine.h"
#include "daemon/quantize/network.h"

struct quantizer {
    struct engine *engine;
    struct interface interface; /* as a daemon serves the model, with its settings */
    struct onnx_file file;
    struct network network;
    const char *output;
    const char **pictures; /* to calibrate on */
    size_t picture_count;
    FILE *progress;
};

/* A line for opctl, which may come before the reply. */
static inline void quantizer_tell_progress(const struct quantizer *quantizer, const char *step,
                                           size_t done, size_t total)
{
    (void)fprintf(quantizer->progress, "%zu %zu %s\n", done, total, step);
    (void)fflush(quantizer->progress);
}

#endif
