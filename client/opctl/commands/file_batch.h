/* Sends a model the image files that the command line names. Several are in flight, so that the
 * daemon can batch them, and results are printed in the files' order. */
#ifndef OPCTL_COMMANDS_FILE_BATCH_H
#define OPCTL_COMMANDS_FILE_BATCH_H

#include "client/opctl/io/daemon.h"

/* What a command does for each file. `context` goes to its functions. */
struct file_command {
    const char *verb; /* for the summary, such as "classified" */
    void *context;

    /* Gets the files and the model's description, before anything is sent. Returns the name of the
     * input that takes the files, or NULL for the model's picture. */
    const char *(*prepare)(void *context, const struct words *paths, const json_t *model);

    /* A request that lacks only its input. */
    opd_request *(*request)(void *context);

    /* Adds what the reply holds for file `index` to its result, which has `file`. */
    void (*read)(void *context, size_t index, const opd_reply *reply, json_t *result);

    /* Prints a result that is no failure, below the file's name. */
    void (*print)(const json_t *result);
};

/* Ends the program with a failure if any file fails. */
void file_batch_run(struct cli *cli, const struct file_command *command);

/* For a model that has no preprocessing. */
__attribute__((noreturn)) void fail_without_images(const struct cli *cli);

/* A line for a class or a detection, with `lead` before its label and `more` behind. */
void print_scored(const json_t *entry, const char *lead, const char *more);

#endif
