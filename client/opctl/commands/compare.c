/* compare: a model's error and speed in bfloat16 or float16. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/comparison.h"
#include "client/opctl/io/image_files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/report.h"

#include <opd/tensor.h>
#include <string.h>

static const char *read_precision(const struct options *options)
{
    const char *text = option_text(options, OPTION_PRECISION);
    opd_dtype dtype = text ? opd_dtype_from_name(text) : OPD_BFLOAT16;

    if (dtype != OPD_BFLOAT16 && dtype != OPD_FLOAT16) {
        fail_usage("--precision is \"%s\"; expected bfloat16 or float16", text);
    }
    return opd_dtype_name(dtype);
}

static const char *why_not_rounded(struct comparison *comparison)
{
    json_auto_t *stats =
        daemon_ask(&comparison->daemons.clis[SIDE_REDUCED], opd_request_new("stats"));
    bool is_bfloat16 = strcmp(comparison->precision, "bfloat16") == 0;

    FOR_EACH_JSON (worker, index, json_object_get(stats, "workers")) {
        if (strcmp(field_text(worker, "device"), "cpu") != 0 ||
            (is_bfloat16 && strstr(field_text(worker, "cpu_features"), "avx512_bf16"))) {
            return arena_text("No kernel here gains from %s on these layers",
                              comparison->precision);
        }
    }
    return is_bfloat16 ? "This CPU lacks AVX512-BF16, which bfloat16 needs"
                       : "Only a GPU has kernels for float16";
}

void command_compare(struct cli *cli)
{
    struct comparison comparison = {.precision = read_precision(cli->options)};
    struct private_daemons *daemons = &comparison.daemons;
    struct image_files files = image_files_find(&cli->operands);

    if (files.paths.count == 0) {
        fail(OPD_NOT_FOUND, "found no .jpg or .png file in %s", words_text(&cli->operands));
    }
    struct model_files model = model_files_find(cli);
    *daemons = private_daemons_prepare(cli, &model);
    private_daemons_start(daemons, SIDE_FLOAT32, model.file, "float32");
    private_daemons_start(daemons, SIDE_REDUCED, model.file, comparison.precision);
    private_daemons_await(daemons, SIDE_FLOAT32);
    private_daemons_await(daemons, SIDE_REDUCED);
    comparison_describe_model(&comparison);
    comparison_run(&comparison, cli->options, files.paths);
    comparison.cause = comparison.rounded ? NULL : why_not_rounded(&comparison);
    private_daemons_stop(daemons);

    json_auto_t *report = comparison_report(&comparison, files.passed_over);
    comparison_print(report, &comparison);
    report_json(report);
}
