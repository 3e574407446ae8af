/* opctl's commands. Each returns only if it succeeded. */
#ifndef OPCTL_COMMANDS_COMMANDS_H
#define OPCTL_COMMANDS_COMMANDS_H

#include "client/opctl/io/daemon.h"

void command_list_ops(struct cli *cli);
void command_list_models(struct cli *cli);
void command_load(struct cli *cli);
void command_unload(struct cli *cli);
void command_describe(struct cli *cli);
void command_status(struct cli *cli);
void command_classify(struct cli *cli);
void command_detect(struct cli *cli);
void command_segment(struct cli *cli);
void command_embed(struct cli *cli);
void command_render(struct cli *cli);
void command_top(struct cli *cli);
void command_infer(struct cli *cli);
void command_run_op(struct cli *cli);
void command_explain(struct cli *cli);
void command_profile(struct cli *cli);
void command_bench(struct cli *cli);
void command_compare(struct cli *cli);
void command_quantize(struct cli *cli);
void command_tune(struct cli *cli);
void command_check_model(struct cli *cli);
void command_check_plugin(struct cli *cli);

#endif
