#include "daemon/check/report.h"

#include "proto/util/text.h"

#define MAX_REPORTS 2

static void print_instance(const struct kernel_instance *instance, FILE *file)
{
    sample_print(instance->sample, file);
    (void)fputs("  with strides", file);
    for (size_t i = 0; i < operand_count(instance); i++) {
        if (instance->values[i] && instance->layouts[i].dtype && !is_packed(instance, i)) {
            (void)fprintf(file, " %s:%s%s", instance->values[i]->name,
                          opd_dtype_name(instance->layouts[i].dtype),
                          list_text(instance->layouts[i].rank, instance->layouts[i].strides).text);
        }
    }
    (void)fputc('\n', file);
}

/* Returns a file for the text of the sample. */
static FILE *begin_trace(struct stage_trace *trace, struct signature_result *result,
                         const char *stage)
{
    trace->changes++;
    trace->result = result;
    trace->stage = stage;
    memset(trace->sample, 0, sizeof trace->sample);
    return must(fmemopen(trace->sample, sizeof trace->sample - 1, "w"));
}

void trace_stage(struct stage_trace *trace, const char *stage, const struct sample *sample)
{
    if (trace) {
        FILE *file = begin_trace(trace, NULL, stage);

        if (sample) {
            sample_print(sample, file);
        }
        (void)fclose(file);
    }
}

void trace_instance(const struct kernel_test *test, const struct kernel_instance *instance,
                    const char *stage)
{
    if (test->trace) {
        FILE *file = begin_trace(test->trace, &test->results[instance->signature], stage);

        if (instance->sample->expected == EXPECT_CASE) {
            (void)fprintf(file, "  in case %s\n", test->origin);
        }
        print_instance(instance, file);
        (void)fclose(file);
    }
}

void report_failure(const struct kernel_test *test, struct kernel_instance *instance,
                    const opd_error *error)
{
    const struct kernel *kernel = test->kernel;
    struct signature_result *result = &test->results[instance->signature];

    instance->failed = true;
    if (test->trace) {
        result->fault = instance->fault;
        (void)snprintf(result->message, sizeof result->message, "%s: %s", test->trace->stage,
                       error->message);
        memcpy(result->sample, test->trace->sample, sizeof result->sample);
    }
    if (result->failures++ >= MAX_REPORTS || test->trace) {
        return;
    }
    printf("FAIL %s %s/%s signature %zu: %s\n  %s, %u thread(s), precision %s, nodes",
           kernel->plugin->table.name, kernel->table.op, kernel->table.name, instance->signature,
           error->message, test->origin, instance->call.host->threads,
           instance->call.options & OPD_CALL_TF32 ? "TF32"
                                                  : opd_dtype_name(instance->call.precision));
    for (size_t i = 0; i < instance->region.node_count; i++) {
        printf(" %zu", node_of(instance->region.nodes[i])->index);
    }
    printf(" of\n");
    print_instance(instance, stdout);
}
