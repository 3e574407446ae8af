/* A model's error and speed in a lower precision, for compare and quantize. A case is what one
 * request carries. It goes to each daemon in turn, so that both meet the same load on the machine.
 */
#ifndef OPCTL_COMMANDS_COMPARISON_H
#define OPCTL_COMMANDS_COMPARISON_H

#include "client/opctl/io/private_daemons.h"
#include "client/opctl/output/box_agreement.h"
#include "client/opctl/output/difference.h"

struct comparison {
    struct private_daemons daemons;
    const char *precision;
    const char *step; /* for the progress bar, or NULL */
    bool only_images; /* whatever a file is called */
    bool detects;     /* boxes are compared, and not outputs */

    json_t *model;
    struct box_agreement boxes;
    size_t cases;
    size_t most_bytes;
    struct difference *differences; /* by the model's outputs, like `changes` */
    json_t *changes;
    bool rounded;      /* some run used the precision */
    const char *cause; /* if none did */
    size_t runs;       /* of each case */
    size_t timings;
    double *times[SIDE_COUNT];
    double *ratios;
};

/* In this order. The first needs only the float32 daemon, and the report ends `model`. */
void comparison_describe_model(struct comparison *comparison);
void comparison_run(struct comparison *comparison, const struct options *options,
                    struct words files);
json_t *comparison_report(struct comparison *comparison, size_t passed_over);
void comparison_print(const json_t *report, const struct comparison *comparison);

#endif
