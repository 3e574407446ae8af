#include "daemon/engine/graph/move.h"

#include <opd/tensor.h>

#include "daemon/base/size.h"

/* Less than this is done before another thread could start on it: within a run, where the threads
 * stand by, and outside one, where they sleep. */
enum {
    LEAST_PART_BYTES = 32 << 10,
    LEAST_LONE_PART_BYTES = 512 << 10,
    MOST_PART_BYTES = 2 << 20, /* between checkpoints */
};

struct work {
    const struct move *move;
    const opd_host *host;
    void *to;
    const void *from;
};

static size_t count_parts(const opd_host *host, const opd_tensor *to, const opd_tensor *from,
                          size_t least_part_bytes)
{
    size_t bytes = size_max(opd_tensor_bytes(to), opd_tensor_bytes(from));
    size_t most = host->threads * (bytes / MOST_PART_BYTES / host->threads + 1);

    return bytes ? size_min(size_max(bytes / least_part_bytes, 1), most) : 0;
}

void move_init(struct move *move, const opd_host *host, const opd_tensor *to,
               const opd_tensor *from)
{
    move->casts = to->dtype != from->dtype;
    move->parts = count_parts(host, to, from, LEAST_PART_BYTES);
    if (move->parts > 0 && move->casts) {
        cast_init(&move->cast, to, from);
    } else if (move->parts > 0) {
        copy_init(&move->copy, to, from);
    }
}

/* It completes even if the run is cancelled, since its elements may be read as indices. */
static void move_part(void *context, size_t part)
{
    const struct work *work = context;

    if (part > 0) {
        (void)work->host->checkpoint(work->host);
    }
    if (work->move->casts) {
        cast_run(&work->move->cast, work->to, work->from, part, work->move->parts);
    } else {
        copy_run(&work->move->copy, work->to, work->from, part, work->move->parts);
    }
}

void move_run(const struct move *move, const opd_host *host, void *to, const void *from)
{
    struct work work = {move, host, to, from};

    if (move->parts == 1) {
        move_part(&work, 0);
    } else if (move->parts > 1) {
        host->parallel(host, move->parts, move_part, &work);
    }
}

void move_tensor(const opd_host *host, const opd_tensor *to, const opd_tensor *from)
{
    struct move move;

    move_init(&move, host, to, from);
    move.parts = count_parts(host, to, from, LEAST_LONE_PART_BYTES);
    move_run(&move, host, to->data, from->data);
}
