/* D-FINE and DEIM. Their own exporters decode inside the graph, to corners in the size that the
 * input orig_target_sizes gives. That of transformers leaves RT-DETR's queries. */
#include "daemon/worker/decoders/queries.h"

static bool fits(const struct decoding *decoding)
{
    const struct output_view *boxes = decoding_named(decoding, "boxes");

    return VIEW_HAS_SHAPE(boxes, decoding->rows, PORT_FREE, 4) &&
           VIEW_HAS_SHAPE(decoding_named(decoding, "labels"), decoding->rows, boxes->shape[1]) &&
           VIEW_HAS_SHAPE(decoding_named(decoding, "scores"), decoding->rows, boxes->shape[1]);
}

static void read_rows(struct decoding *decoding)
{
    const struct output_view *boxes = decoding_named(decoding, "boxes");
    const struct output_view *labels = decoding_named(decoding, "labels");
    const struct output_view *scores = decoding_named(decoding, "scores");
    int64_t row = decoding->row;

    for (int64_t i = 0; i < boxes->shape[1]; i++) {
        (void)decoding_add(decoding, box_from_corners(view_at(boxes, row, i), boxes->strides[2]),
                           *view_at(scores, row, i), *view_at(labels, row, i));
    }
}

const struct box_layout dfine_rows = {"\"labels\" [N,Q], \"boxes\" [N,Q,4] and \"scores\" [N,Q]", 1,
                                      fits, read_rows};

const struct decoder decoder_dfine = {
    .names = {"dfine", "deim"},
    .layouts = {&dfine_rows, &rtdetr_queries},
    .preprocess = &rtdetr_stretch,
};
