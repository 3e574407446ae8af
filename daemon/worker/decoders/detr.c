/* DETR and YOLOS, whose last class stands for no object. */
#include "daemon/worker/decoders/queries.h"

static bool fits(const struct decoding *decoding)
{
    return queries_fit(decoding, 2);
}

static void read_queries(struct decoding *decoding)
{
    queries_read_softmax(decoding, false);
}

static const struct box_layout queries = {"logits [N,Q,C+1] and boxes [N,Q,4]", 1, fits,
                                          read_queries};

static const struct preprocess shorter_side = {
    .resize = {800, 800},
    .max_side = 1333,
    .fit = FIT_CROP,
    .multiple = 1,
    .antialias = true,
    .background = {255, 255, 255},
    IMAGENET_MEAN_AND_STD,
};

const struct decoder decoder_detr = {
    .names = {"detr", "yolos"},
    .layouts = {&queries},
    .preprocess = &shorter_side,
};
