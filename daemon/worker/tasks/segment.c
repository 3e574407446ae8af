/* Semantic segmentation: the class of each pixel of the picture. Scores are interpolated before the
 * best is taken, so edges are as fine as the picture. */
#include <math.h>

#include "daemon/base/memory.h"
#include "daemon/worker/tasks/grid.h"
#include "daemon/worker/tasks/result_picture.h"

enum {
    NO_CLASS = UINT16_MAX /* which becomes 255 in a map of bytes */
};

struct segmenting {
    struct grid grid;
    bool has_classes; /* and not scores */
    float threshold;  /* for a single score */
    uint16_t *cells;  /* the class of each cell, row by row */
    int64_t most;     /* the highest class that there may be */
};

/* A file may end in its sigmoid or before it. A whole map of logits does not stay within 0 and 1,
 * which rounding may pass by a little. */
static bool holds_probabilities(const struct grid *grid)
{
    for (int64_t y = 0; y < grid->size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < grid->size[AXIS_X]; x++) {
            if (fabsf(*grid_cell(grid, x, y) - 0.5F) > 0.51F) {
                return false;
            }
        }
    }
    return true;
}

static uint16_t classify_cell(const struct segmenting *segmenting, const float *cell)
{
    const struct grid *grid = &segmenting->grid;
    float index = segmenting->has_classes ? *cell
                  : grid->channels == 1
                      ? (float)(*cell > segmenting->threshold)
                      : (float)best_index(cell, grid->channel_stride, grid->channels);

    return index >= 0 && index < NO_CLASS ? (uint16_t)index : NO_CLASS;
}

static uint16_t class_at(const struct segmenting *segmenting, int64_t x, int64_t y)
{
    return segmenting->cells[y * segmenting->grid.size[AXIS_X] + x];
}

static uint16_t classify_pixel(const struct segmenting *segmenting, const struct grid_tap *x,
                               const struct grid_tap *y)
{
    const struct grid *grid = &segmenting->grid;
    uint16_t best = class_at(segmenting, x->low, y->low);

    if (x->unseen || y->unseen) {
        return NO_CLASS;
    }
    if (segmenting->has_classes) {
        return class_at(segmenting, x->weight < 0.5F ? x->low : x->high,
                        y->weight < 0.5F ? y->low : y->high);
    }
    /* A class that wins at all four corners wins between them. */
    if (best == class_at(segmenting, x->high, y->low) &&
        best == class_at(segmenting, x->low, y->high) &&
        best == class_at(segmenting, x->high, y->high)) {
        return best;
    }
    float most = grid_read(grid, x, y, 0);
    best = grid->channels == 1 && most > segmenting->threshold;
    for (int64_t index = 1; index < grid->channels && index < NO_CLASS; index++) {
        float score = grid_read(grid, x, y, index);

        if (score > most) {
            most = score;
            best = (uint16_t)index;
        }
    }
    return best;
}

static void classify_cells(struct segmenting *segmenting)
{
    const struct grid *grid = &segmenting->grid;
    uint16_t *next = segmenting->cells;

    for (int64_t y = 0; y < grid->size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < grid->size[AXIS_X]; x++, next++) {
            *next = classify_cell(segmenting, grid_cell(grid, x, y));
            if (*next != NO_CLASS && *next > segmenting->most) {
                segmenting->most = *next;
            }
        }
    }
}

opd_status segment_sample(const struct task_sample *sample, struct pack *results, opd_error *error)
{
    const struct port *port = sample->options->port;
    struct rectangle region = sample->transform.region;
    struct segmenting segmenting = {0};
    struct grid *grid = &segmenting.grid;
    struct grid_tap *taps[2];

    if (grid_of_sample(sample, grid, error)) {
        return error->status;
    }
    segmenting.has_classes =
        grid->channels == 1 && sample->outputs[sample->options->output].is_integer;
    segmenting.threshold = grid->channels == 1 && holds_probabilities(grid) ? 0.5F : 0;
    segmenting.most = (segmenting.has_classes ? (int64_t)port->label_count : grid->channels) - 1;
    segmenting.cells =
        pool_allocate(sample->scratch, (size_t)(grid->size[AXIS_X] * grid->size[AXIS_Y]),
                      sizeof *segmenting.cells);
    if (!segmenting.cells ||
        !grid_find_taps(grid, &sample->transform, region, sample->scratch, taps)) {
        return FAIL_NO_MEMORY(error);
    }
    classify_cells(&segmenting);

    bool many = segmenting.most > UINT8_MAX;
    struct result_picture map = {many ? RESULT_MANY_CLASSES : RESULT_CLASSES,
                                 {region.size[AXIS_X], region.size[AXIS_Y]},
                                 NULL};
    if (result_picture_begin(&map, sample, error)) {
        return error->status;
    }
    for (int64_t y = 0, i = 0; y < region.size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < region.size[AXIS_X]; x++, i++) {
            uint16_t index = classify_pixel(&segmenting, &taps[AXIS_X][x], &taps[AXIS_Y][y]);

            if (many) {
                ((uint16_t *)map.data)[i] = index;
            } else {
                map.data[i] = (uint8_t)index;
            }
        }
    }
    return result_picture_finish(&map, sample, results, error);
}
