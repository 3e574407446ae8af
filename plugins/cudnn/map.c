#include "plugins/cudnn/map.h"

#include "plugins/cudnn/gpu.h"
#include "plugins/cudnn/loop_nest.h"

static void cut_into_runs(struct map_args *map)
{
    map->length = map->filled = map->nest.sizes[0];
    memcpy(map->steps, map->nest.strides[0], sizeof map->steps);
    loop_nest_group(&map->nest, 0, RUN);
    map->threads = (uint32_t)loop_nest_count(&map->nest);
}

void map_init(struct map_args *map, const opd_tensor *y, const opd_tensor *x, const opd_tensor *b,
              const opd_tensor *c)
{
    const opd_tensor *tensors[OPERAND_COUNT] = {y, x, b, c};

    *map = (struct map_args){.activation = activation_none(), .weight = 1};
    for (int i = 0; i < OPERAND_COUNT; i++) {
        map->operands[i] = operand_of(tensors[i]);
    }
    (void)loop_nest_init(&map->nest, tensors, OPERAND_Y, ALL_AXES);
    cut_into_runs(map);
}

void map_init_padding(struct map_args *map, const opd_tensor *y, const opd_tensor *x)
{
    int64_t channels = y->shape[1];

    *map = (struct map_args){
        .activation = activation_none(),
        .operands = {operand_of(y), operand_of(x)},
        .nest = {.rank = 2,
                 .sizes = {(uint32_t)channels, (uint32_t)(tensor_count(y) / channels)},
                 .strides = {{1, 1}, {channels, x->strides[x->rank - 1]}}},
    };
    cut_into_runs(map);
    map->filled = (uint32_t)x->shape[1];
}

void map_init_post_ops(struct map_args *map, const opd_tensor *y, const opd_tensor *x,
                       const opd_tensor *bias, const opd_tensor *residual,
                       const struct post_ops *post_ops)
{
    map_init(map, y, x, bias, residual);
    map->operation = bias ? OPERATION_ADD : OPERATION_NONE;
    map->activation = post_ops->activation;
    map->c_last = post_ops->residual_last;
}

opd_status map_queue(const struct map_args *map, void *stream, void *y, void *x, void *b, void *c,
                     opd_error *error)
{
    void *addresses[OPERAND_COUNT] = {y, x, b, c};
    struct map_args argument = *map;

    for (int i = 0; i < OPERAND_COUNT; i++) {
        argument.operands[i].data = map->operands[i].size ? addresses[i] : NULL;
    }
    return gpu_launch(gpu.kernels.map, &argument, argument.threads, stream, error);
}
