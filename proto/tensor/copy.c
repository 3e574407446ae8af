/* Reduces a copy to a stack of planes, and shares those out. A plane's columns run along the
 * destination's fastest axis; its rows run along the source's, if that is another. */
#include "proto/tensor/copy.h"

#include <inttypes.h>

enum {
    GRANULE = 16,        /* parts meet at multiples of this, so that no tile is cut */
    MANY_ROWS = 1024,    /* enough to share out evenly, so rows stay whole */
    MOST_WARM = 8 << 20, /* bytes; two tensors of more are unlikely to be in the last cache */
    SHORT_ROW = 4 << 10, /* bytes; threads that shared one would fetch each other's lines */
};

/* Leaves out axes of size 1, whose strides may be anything. */
static void sort_axes(struct copy *copy, const opd_tensor *to, const opd_tensor *from)
{
    int64_t element = (int64_t)copy->element;

    for (int i = 0; i < to->rank; i++) {
        if (to->shape[i] == 1) {
            continue;
        }
        struct copy_axis axis = {to->shape[i], to->strides[i] * element,
                                 from->strides[i] * element};
        int place = copy->rank++;

        for (; place > 0 && imaxabs(copy->axes[place - 1].to) < imaxabs(axis.to); place--) {
            copy->axes[place] = copy->axes[place - 1];
        }
        copy->axes[place] = axis;
    }
}

/* Turns axes round so that the fastest of each side goes forwards, as the vector routines need. */
static void reverse_axes(struct copy *copy)
{
    for (int i = 0; i < copy->rank; i++) {
        struct copy_axis *axis = &copy->axes[i];

        if ((i == copy->rank - 1 ? axis->to : axis->from) < 0) {
            copy->to_offset += (axis->size - 1) * axis->to;
            copy->from_offset += (axis->size - 1) * axis->from;
            axis->to = -axis->to;
            axis->from = -axis->from;
        }
    }
}

static bool continues(int64_t outer_stride, int64_t size, int64_t stride)
{
    int64_t product;

    return !__builtin_mul_overflow(size, stride, &product) && product == outer_stride;
}

static void merge_axes(struct copy *copy)
{
    int kept = 0;

    for (int i = 0; i < copy->rank; i++) {
        struct copy_axis axis = copy->axes[i];

        if (kept > 0 && continues(copy->axes[kept - 1].to, axis.size, axis.to) &&
            continues(copy->axes[kept - 1].from, axis.size, axis.from)) {
            axis.size *= copy->axes[--kept].size;
        }
        copy->axes[kept++] = axis;
    }
    copy->rank = kept;
}

static void pad_to_a_plane(struct copy *copy)
{
    int64_t element = (int64_t)copy->element;

    for (; copy->rank < 2; copy->rank++) {
        copy->axes[1] = copy->axes[0];
        copy->axes[0] = (struct copy_axis){1, element, element};
    }
}

/* Makes the source's fastest axis the rows, unless it is the columns. */
static void choose_rows(struct copy *copy)
{
    int last = copy->rank - 1;
    int fastest = last;

    for (int i = last - 1; i >= 0; i--) {
        int64_t stride = imaxabs(copy->axes[i].from);

        if (stride != 0 && stride < imaxabs(copy->axes[fastest].from)) {
            fastest = i;
        }
    }
    for (; fastest < last - 1; fastest++) {
        struct copy_axis axis = copy->axes[fastest];

        copy->axes[fastest] = copy->axes[fastest + 1];
        copy->axes[fastest + 1] = axis;
    }
}

void copy_init(struct copy *copy, const opd_tensor *to, const opd_tensor *from)
{
    int64_t count = opd_shape_count(to->rank, to->shape);

    *copy = (struct copy){.element = opd_dtype_size(to->dtype)};
    if (count == 0) {
        return;
    }
    sort_axes(copy, to, from);
    merge_axes(copy);
    reverse_axes(copy);
    pad_to_a_plane(copy);
    choose_rows(copy);

    struct copy_axis rows = copy->axes[copy->rank - 2];
    struct copy_axis columns = copy->axes[copy->rank - 1];
    bool by_rows = rows.size >= columns.size || rows.size >= MANY_ROWS ||
                   (rows.size >= 4 * GRANULE && columns.size < SHORT_ROW / (int64_t)copy->element);

    copy->plane =
        copy_plane_avx2(rows, columns, copy->element, count > MOST_WARM / (int64_t)copy->element);
    if (!copy->plane) {
        copy->plane = copy_plane_portable(rows, columns, copy->element);
    }
    copy->divided = by_rows ? copy->rank - 2 : copy->rank - 1;
}

/* Where share `part` of `total` starts, computed without overflow. */
static int64_t share(int64_t total, size_t part, size_t parts)
{
    return (int64_t)((size_t)total / parts * part + (size_t)total % parts * part / parts);
}

/* Copies `count` places of the divided axis, from `start`, in one plane of the stack. */
static void run_plane(const struct copy *copy, char *to, const char *from, int64_t plane,
                      int64_t start, int64_t count)
{
    struct copy_axis rows = copy->axes[copy->rank - 2];
    struct copy_axis columns = copy->axes[copy->rank - 1];
    struct copy_axis *divided = copy->divided == copy->rank - 1 ? &columns : &rows;

    for (int i = copy->rank - 3; i >= 0; i--) {
        int64_t index = plane % copy->axes[i].size;

        plane /= copy->axes[i].size;
        to += index * copy->axes[i].to;
        from += index * copy->axes[i].from;
    }
    divided->size = count < divided->size - start ? count : divided->size - start;
    copy->plane(to + start * divided->to, from + start * divided->from, rows, columns,
                copy->element);
}

void copy_run(const struct copy *copy, void *to, const void *from, size_t part, size_t parts)
{
    if (copy->rank == 0) {
        return;
    }
    int64_t per_plane = (copy->axes[copy->divided].size - 1) / GRANULE + 1;
    int64_t granules = per_plane;

    for (int i = 0; i < copy->rank - 2; i++) {
        granules *= copy->axes[i].size;
    }
    int64_t next = share(granules, part, parts);
    int64_t left = share(granules, part + 1, parts) - next;
    int64_t start = next % per_plane;

    for (int64_t plane = next / per_plane; left > 0; plane++) {
        int64_t count = left < per_plane - start ? left : per_plane - start;

        run_plane(copy, (char *)to + copy->to_offset, (const char *)from + copy->from_offset, plane,
                  start * GRANULE, count * GRANULE);
        left -= count;
        start = 0;
    }
}
