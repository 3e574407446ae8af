#include "daemon/engine/move.h"

#include <opd/tensor.h>

#include "daemon/base/size.h"
#include "daemon/engine/cast.h"

/* Less than this is done before another thread could start on it: within a run, where the threads
 * stand by, and outside one, where they sleep. */
enum {
    LEAST_PART_BYTES = 32 << 10,
    LEAST_LONE_PART_BYTES = 512 << 10
};

struct work {
    const struct move *move;
    void *to;
    const void *from;
};

void move_init(struct move *move, const opd_host *host, const opd_tensor *to,
               const opd_tensor *from)
{
    size_t bytes = (size_t)opd_shape_count(to->rank, to->shape) * opd_dtype_size(to->dtype);

    move->parts = bytes ? size_min(size_max(bytes / LEAST_PART_BYTES, 1), host->threads) : 0;
    if (move->parts > 0) {
        copy_init(&move->copy, to, from);
    }
}

static void move_part(void *context, size_t part)
{
    const struct work *work = context;

    copy_run(&work->move->copy, work->to, work->from, part, work->move->parts);
}

void move_run(const struct move *move, const opd_host *host, void *to, const void *from)
{
    struct work work = {move, to, from};

    if (move->parts == 1) {
        move_part(&work, 0);
    } else if (move->parts > 1) {
        host->parallel(host, move->parts, move_part, &work);
    }
}

struct casting {
    struct cast cast;
    size_t parts;
};

static void cast_part(void *context, size_t part)
{
    const struct casting *casting = context;

    cast_run(&casting->cast, part, casting->parts);
}

static void cast_in_parts(const opd_host *host, const opd_tensor *to, const opd_tensor *from,
                          size_t least_part_bytes)
{
    size_t bytes = size_max(opd_tensor_bytes(to), opd_tensor_bytes(from));
    struct casting casting = {.parts = size_min(bytes / least_part_bytes, host->threads)};

    if (bytes == 0) {
        return;
    }
    cast_init(&casting.cast, to, from);
    if (casting.parts > 1) {
        host->parallel(host, casting.parts, cast_part, &casting);
    } else {
        cast_run(&casting.cast, 0, 1);
    }
}

void move_cast(const opd_host *host, const opd_tensor *to, const opd_tensor *from)
{
    cast_in_parts(host, to, from, LEAST_PART_BYTES);
}

void move_tensor(const opd_host *host, const opd_tensor *to, const opd_tensor *from)
{
    struct move move;

    if (to->dtype != from->dtype) {
        cast_in_parts(host, to, from, LEAST_LONE_PART_BYTES);
        return;
    }
    move_init(&move, host, to, from);
    move.parts = size_min(move.parts, size_max(opd_tensor_bytes(to) / LEAST_LONE_PART_BYTES, 1));
    move_run(&move, host, to->data, from->data);
}
