/* Quantised layers, in the form that the host gives to kernels. */
#ifndef CHECK_QUANTIZED_GENERATORS_H
#define CHECK_QUANTIZED_GENERATORS_H

#include "daemon/check/sample_builder.h"

/* Conversions, and groups of layers. Ends with a zeroed entry. */
extern const struct generator quantized_generators[];

/* Whether a generator of float samples starts them with a node that integer kernels may take. */
bool has_quantized_form(const struct generator *generator);

/* Its recipe is such a generator. It makes that node again, with the same shapes and attributes,
 * but on quantised inputs and with a quantised epilogue. */
void build_quantized_form(struct sample *sample);

#endif
