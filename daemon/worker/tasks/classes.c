#include "daemon/worker/tasks/classes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "plugins/common/element.h"

enum {
    MOST_INSERTED = 32 /* for a longer list, sorting all is safer than insertion */
};

struct candidate {
    double score;
    int64_t index;
};

int64_t classes_count(const opd_tensor *scores)
{
    return opd_shape_count(scores->rank - 1, scores->shape + 1);
}

static int64_t offset_of(const opd_tensor *scores, int64_t row, int64_t column)
{
    int64_t offset = row * scores->strides[0];

    for (int axis = scores->rank - 1; axis > 1; axis--) {
        offset += column % scores->shape[axis] * scores->strides[axis];
        column /= scores->shape[axis];
    }
    return scores->rank > 1 ? offset + column * scores->strides[1] : offset;
}

static double read_score(const opd_tensor *scores, int64_t row, int64_t column)
{
    int64_t size = (int64_t)opd_dtype_size(scores->dtype);
    union element score = {0}; /* in a reply it is not aligned */

    memcpy(&score, (const char *)scores->data + offset_of(scores, row, column) * size,
           (size_t)size);
    return element_get(scores->dtype, &score, 0);
}

static int best_first(const void *left, const void *right)
{
    const struct candidate *a = left;
    const struct candidate *b = right;

    if (isnan(a->score) || isnan(b->score)) {
        if (!isnan(a->score) || !isnan(b->score)) {
            return isnan(a->score) ? 1 : -1;
        }
    } else if (a->score != b->score) {
        return a->score > b->score ? -1 : 1;
    }
    return a->index < b->index ? -1 : 1;
}

/* Leaves the best `kept` of one row at the start of `classes`, in order. */
static void rank(const opd_tensor *scores, int64_t row, int64_t kept, struct candidate *classes)
{
    int64_t count = classes_count(scores);

    for (int64_t i = 0; i < count; i++) {
        struct candidate next = {read_score(scores, row, i), i};
        int64_t place = i < kept || kept > MOST_INSERTED ? i : kept;

        for (; kept <= MOST_INSERTED && place > 0 && best_first(&next, &classes[place - 1]) < 0;
             place--) {
            classes[place] = classes[place - 1];
        }
        classes[place] = next;
    }
    if (kept > MOST_INSERTED) {
        qsort(classes, (size_t)count, sizeof *classes, best_first);
    }
}

void classes_pack(const opd_tensor *scores, int64_t top_k, const char *const *labels,
                  size_t label_count, struct pack *pack, const char *key)
{
    int64_t count = scores->shape[0] > 0 ? classes_count(scores) : 0;
    int64_t kept = top_k < count ? top_k : count;
    struct candidate *classes = calloc((size_t)count + 1, sizeof *classes);

    pack->failed |= !classes;
    pack_array(pack, key);
    for (int64_t row = 0; classes && row < scores->shape[0]; row++) {
        rank(scores, row, kept, classes);
        pack_array(pack, NULL);
        for (const struct candidate *one = classes; one < classes + kept; one++) {
            pack_map(pack, NULL);
            pack_int(pack, "index", one->index);
            pack_double(pack, "score", one->score);
            pack_string(pack, "label",
                        (size_t)one->index < label_count ? labels[one->index] : NULL);
            pack_end(pack);
        }
        pack_end(pack);
    }
    pack_end(pack);
    free(classes);
}
