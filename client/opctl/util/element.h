/* Reads single elements of a tensor of any dtype. */
#ifndef OPCTL_UTIL_ELEMENT_H
#define OPCTL_UTIL_ELEMENT_H

#include "client/opctl/util/json.h"

/* Where the element lies that is at `index` in logical order. */
int64_t element_offset(const opd_tensor *tensor, int64_t index);
double element_at(const opd_tensor *tensor, int64_t offset);
json_t *element_json(const opd_tensor *tensor, int64_t offset);

#endif
