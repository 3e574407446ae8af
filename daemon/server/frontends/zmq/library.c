#include "daemon/server/frontends/zmq/library.h"

#include <dlfcn.h>

opd_status libzmq_load(struct libzmq *library, opd_error *error)
{
    void *handle = dlopen("libzmq.so.5", RTLD_NOW | RTLD_LOCAL);
    bool whole = handle != NULL;

#define X(name)                                                                                    \
    library->name = whole ? dlsym(handle, "zmq_" #name) : NULL;                                    \
    whole = library->name != NULL;
    LIBZMQ_FUNCTIONS(X)
#undef X
    return whole ? OPD_OK
                 : OPD_FAIL(error, OPD_UNAVAILABLE,
                            "cannot load ZeroMQ, which is Debian's package libzmq5: %s", dlerror());
}
