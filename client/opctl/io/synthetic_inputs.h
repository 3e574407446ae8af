/* Tensors that come from no file. A port is one of the inputs in a describe reply; the tensors made
 * for it have its dtype and its preferred format, and at first no data. */
#ifndef OPCTL_IO_SYNTHETIC_INPUTS_H
#define OPCTL_IO_SYNTHETIC_INPUTS_H

#include "client/opctl/util/json.h"

/* From 1x3x224x224, 1,3,224,224 or [1,3,224,224]. */
opd_tensor synthetic_from_shape(const json_t *port, const char *text);

/* Notes in `sizes` what a tensor, which may have no dtype yet, makes of its port's free axes. */
void synthetic_learn_sizes(json_t *sizes, const json_t *port, const opd_tensor *tensor);

/* Free axes that are not in `sizes` get defaults, which are added to the text *defaults. */
opd_tensor synthetic_from_port(const json_t *port, const json_t *sizes, const char **defaults);

/* Gives a tensor elements that are the same every time: noise, or 0 where they could be indices. */
void synthetic_fill(opd_tensor *tensor);

/* From [1,-1], which is int64, or [1.0,2], which is float32. */
opd_tensor synthetic_from_list(const char *text);

#endif
