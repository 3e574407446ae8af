/* A tensor's elements as the numbers or files of an InferTensorContents message. */
#ifndef SERVER_FRONTENDS_GRPC_TYPED_CONTENTS_H
#define SERVER_FRONTENDS_GRPC_TYPED_CONTENTS_H

#include "daemon/server/frontends/oip/inference.h"

extern const struct element_codec contents_codec;

#endif
