/* Loads one model with no daemon, for `opctl check-model`. */
#ifndef CHECK_CHECK_MODEL_H
#define CHECK_CHECK_MODEL_H

#include "daemon/engine/model/model.h"

/* On success it has written a whole reply. An error names the file. */
opd_status check_model(struct engine *engine, const char *path, struct pack *reply,
                       opd_error *error);

#endif
