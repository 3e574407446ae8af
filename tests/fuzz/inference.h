/* What the targets for HTTP and gRPC do with an inference that they have read. */
#ifndef FUZZ_INFERENCE_H
#define FUZZ_INFERENCE_H

#include "daemon/server/frontends/oip/inference.h"

/* Makes its native message and parses that. In the body's place, the message must be the same. */
void fuzz_translate(struct inference *inference);

#endif
