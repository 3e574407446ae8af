/* The cases that a plugin's author gives `opctl check-plugin`: a node, its inputs, and what its
 * outputs must be. opctl has read their files, and sends them as one message:
 *
 *   {"cases": [{name, node: the map in case.json, inputs: [tensor or nil], outputs: [tensor]}]}
 */
#ifndef CHECK_CASES_H
#define CHECK_CASES_H

#include "daemon/check/sample_builder.h"
#include "daemon/engine/model/model.h"

struct given_case {
    const char *name;
    const struct declaration *declaration;
    int32_t opset;
    double tolerance;
    opd_node node;      /* only its attributes */
    opd_tensor *inputs; /* OPD_DTYPE_NONE where absent */
    size_t input_count;
    opd_tensor *outputs;
    size_t output_count;
    struct case_outcome *outcome; /* shared with children */
};

struct cases {
    struct given_case *items;
    size_t count;
    struct case_outcome *outcomes;
    struct model *holder; /* owns all of the above but the outcomes */
    msgpack_unpacked unpacked;
    char *message;
    size_t size;
};

/* `path` may be NULL, for no cases. Call cases_fini() whatever the result. */
opd_status cases_read(struct cases *cases, struct engine *engine, const struct plugin *plugin,
                      const char *path, opd_error *error);
void cases_fini(struct cases *cases);

/* Those of one operator, ending with a zeroed entry. */
const struct generator *cases_generators(struct cases *cases, const struct family *family);

#endif
