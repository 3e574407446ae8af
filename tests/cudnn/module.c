/* The plugin's own kernels, compiled for the host. Their threads run one after another, the last
 * first. The first lane of a group does the work of all, so only the exchange between lanes is not
 * the code that a GPU runs. */
#include <stdlib.h>

#include "plugins/cudnn/kernels.h"
#include "tests/cudnn/double.h"

static uint32_t thread;

#define KERNEL(name) static void kernel_##name
#define INLINE static inline
#define NOINLINE static
#define UNROLL
#define ROLLED
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define AT(type, address) (*(type *)reach(address, sizeof(type), sizeof(type)))
#define THREAD thread
#define LANES_HELD(lanes) (lanes)

#define widen_float16 float_from_float16
#define narrow_float16 float16_from_double
#define as_float float_from_bits
#define combine_lanes(how, value, lanes) (value)

static inline uint32_t as_bits(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

#include "plugins/cudnn/kernels.cu" /* NOLINT(bugprone-suspicious-include) */

struct launch {
    uint32_t threads;
    union {
#define X(name) struct name##_args name;
        KERNEL_LIST(X)
#undef X
    };
};

struct CUmod_st {
    size_t serial;
    const char *text;
};

struct CUfunc_st {
    const char *name;
    size_t argument_bytes;
    void (*work)(void *launch);
};

#define X(name)                                                                                    \
    static void work_##name(void *argument)                                                        \
    {                                                                                              \
        const struct launch *launch = argument;                                                    \
                                                                                                   \
        for (thread = launch->threads; thread-- > 0;) {                                            \
            kernel_##name(launch->name);                                                           \
        }                                                                                          \
    }
KERNEL_LIST(X)
#undef X

static struct CUfunc_st functions[] = {
#define X(name) {"kernel_" #name, sizeof(struct name##_args), work_##name},
    KERNEL_LIST(X)
#undef X
};

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER;
    *module = zeroed(sizeof **module);
    **module = (struct CUmod_st){serial_new("a module"), image};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    ENTER;
    serial_end(hmod->serial);
    free(hmod);
    return CUDA_SUCCESS;
}

/* The PTX must have the kernel, and nvcc must have given its argument the size that it has here. */
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    ENTER;
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        char parameter[128];

        (void)snprintf(parameter, sizeof parameter, " %s_param_0[%zu]", name,
                       functions[i].argument_bytes);
        if (strcmp(name, functions[i].name) == 0 && strstr(hmod->text, parameter)) {
            *hfunc = &functions[i];
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
                        unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
                        unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
                        void **kernelParams, void **extra)
{
    ENTER;
    struct launch launch = {.threads = gridDimX * blockDimX};

    EXPECT(gridDimX > 0 && gridDimY == 1 && gridDimZ == 1);
    EXPECT(blockDimX == BLOCK_THREADS && blockDimY == 1 && blockDimZ == 1);
    EXPECT(sharedMemBytes == 0 && !extra);
    memcpy((char *)&launch + offsetof(struct launch, map), kernelParams[0], f->argument_bytes);
    stream_queue(hStream, f->work, &launch, sizeof launch, 2000);
    return context_status();
}
