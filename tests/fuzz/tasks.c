/* Outputs of any shapes and values, through every decoder and task. The first bytes choose the
 * task, its options and the shapes, and the rest are the elements, over and over. */
#include <math.h>
#include <opd/tensor.h>
#include <stdlib.h>

#include "daemon/base/size.h"
#include "daemon/worker/decoders/decoders.h"
#include "daemon/worker/tasks/task_sample.h"
#include "tests/fuzz/fuzz.h"

enum {
    MOST_OUTPUTS = 5,
    MOST_ELEMENTS = 1 << 12
};

struct choices {
    const uint8_t *data;
    size_t size;
    size_t taken;
};

static int choose(struct choices *choices, size_t count)
{
    return (int)(choices->data[choices->taken++ % choices->size] % count);
}

static float *make_output(struct choices *choices, struct output_view *view)
{
    static const char *const names[] = {"y",      "logits", "pred_boxes", "dets",
                                        "labels", "boxes",  "scores"};
    static const int64_t sizes[] = {1, 1, 4, 6, 7, 0, 2, 3, 5, 8, 9, 12, 18, 21, 63};
    static const float odd[] = {0, 0, 1, 2, -1, 20, 1e30F, -3e38F, INFINITY, NAN};
    int64_t count = 1;

    *view = (struct output_view){.name = names[choose(choices, COUNT_OF(names))]};
    view->is_integer = choose(choices, 2);
    view->rank = choose(choices, 5);
    for (int axis = view->rank; axis-- > 0;) {
        int64_t size = sizes[choose(choices, COUNT_OF(sizes))];

        view->shape[axis] = count * size > MOST_ELEMENTS ? 1 : size;
        view->strides[axis] = count;
        count *= view->shape[axis];
    }
    float *values = malloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        size_t pick = choices->data[(choices->size - 1 - (size_t)i % choices->size)];

        values[i] = pick < 4 * COUNT_OF(odd) ? odd[pick / 4] : (float)pick / 200;
    }
    view->data = values;
    return values;
}

static void choose_options(struct choices *choices, struct task_options *options,
                           struct task_request *request)
{
#define X(name) &decoder_##name,
    static const struct decoder *const decoders[] = {DECODER_LIST(X)};
#undef X
    struct task *task = &options->task;

    *task = task_defaults;
    options->decoder = decoders[choose(choices, COUNT_OF(decoders))];
    options->layout =
        choose(choices, 4) == 3 ? (enum axes)(1 + choose(choices, AXES_NHW)) : AXES_NCHW;
    task->classes = choose(choices, 3);
    task->oriented = choose(choices, 4) == 3;
    task->keypoints[0] = choose(choices, 4) == 3;
    task->keypoints[1] = 2 + choose(choices, 2);
    task->picture = (enum task_picture)choose(choices, TASK_PICTURE_ALPHA + 1);
    request->draw = choose(choices, 2);
    request->png = choose(choices, 2);
    request->masks = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static task_decoder *const tasks[] = {detect_sample, segment_sample, embed_sample,
                                          render_sample};
    static uint8_t pixels[3 * 24 * 40];
    struct choices choices = {data, size, 0};
    struct preprocess preprocess = {.size = {32, 32}, .resize = {32, 32}, .multiple = 1};
    struct rectangle region = {{3, 2}, {30, 11}};
    struct picture picture = {.size = {40, 24}, .samples = 1, .color = COLOR_RGB};
    struct task_request request = {0};
    struct task_options options = {.request = &request, .port = &(struct port){.name = "y"}};
    struct output_view views[MOST_OUTPUTS];
    float *memory[MOST_OUTPUTS] = {0};
    struct pool pool = {0};
    struct pack results = {0};
    struct pack drawings = {0};
    opd_error error;

    if (size == 0) {
        return 0;
    }
    int task = choose(&choices, 8) % 7 - 3; /* detect has the most to show */
    request.type = (enum task_type)(TASK_DETECT + (task > 0 ? task : 0));
    preprocess.fit = (enum fit)(FIT_STRETCH + choose(&choices, 4));
    picture.regions = choose(&choices, 2) ? &region : NULL;
    REQUIRE(!opd_tensor_init(&picture.pixels, pixels, OPD_UINT8, 4, (int64_t[]){1, 3, 24, 40},
                             OPD_CONTIGUOUS, NULL));
    choose_options(&choices, &options, &request);

    struct task_sample sample = {
        .options = &options,
        .outputs = views,
        .output_count = 1 + (size_t)choose(&choices, MOST_OUTPUTS),
        .rows = 1,
        .transform = preprocess_transform(&preprocess, &picture, 0),
        .source = &(struct image_samples){.picture = &picture, .preprocess = &preprocess},
        .scratch = &pool,
        .drawings = &drawings,
        .max_bytes = 1 << 20,
    };
    for (size_t i = 0; i < sample.output_count; i++) {
        memory[i] = make_output(&choices, &views[i]);
    }
    if (fuzz_check(tasks[request.type - TASK_DETECT](&sample, &results, &error), &error) ==
        OPD_OK) {
        REQUIRE(results.size > 0 && results.depth == 0 && !results.failed);
    }
    for (size_t i = 0; i < sample.output_count; i++) {
        free(memory[i]);
    }
    pack_fini(&results);
    pack_fini(&drawings);
    pool_fini(&pool);
    return 0;
}
