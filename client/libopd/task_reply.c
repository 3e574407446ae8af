/* The results of detect, segment, embed and render. */
#include "client/libopd/item.h"
#include "proto/msgpack/unpack.h"

/* That with tensors, if the reply has two. */
static const opd_item *find_results(const opd_reply *reply)
{
    static const char *const keys[] = {"class_maps", "embeddings", "pictures", "detections"};
    const opd_item *results = NULL;

    for (size_t i = 0; !results && i < sizeof keys / sizeof *keys; i++) {
        results = opd_item_find(opd_reply_root(reply), keys[i]);
    }
    return results;
}

static const opd_item *find_detections(const opd_reply *reply, size_t sample)
{
    return opd_item_at(opd_item_find(opd_reply_root(reply), "detections"), sample);
}

size_t opd_reply_sample_count(const opd_reply *reply)
{
    return opd_item_count(find_results(reply));
}

size_t opd_reply_detection_count(const opd_reply *reply, size_t sample)
{
    return opd_item_count(find_detections(reply, sample));
}

bool opd_reply_detection(const opd_reply *reply, size_t sample, size_t index,
                         opd_detection *detection)
{
    return opd_item_detection(opd_item_at(find_detections(reply, sample), index), detection);
}

const opd_item *opd_detection_result(const opd_detection *detection, const char *step)
{
    return opd_item_find(opd_item_find(detection->item, "results"), step);
}

bool opd_item_detection(const opd_item *item, opd_detection *detection)
{
    *detection = (opd_detection){
        .index = opd_item_int(opd_item_find(item, "index"), 0),
        .label = opd_item_string(opd_item_find(item, "label"), NULL),
        .score = opd_item_double(opd_item_find(item, "score"), 0),
        .item = item,
    };
    for (size_t i = 0; i < 4; i++) {
        detection->box[i] = opd_item_double(opd_item_at(opd_item_find(item, "box"), i), 0);
    }
    return item != NULL;
}

bool opd_reply_result(const opd_reply *reply, size_t sample, opd_tensor *tensor)
{
    return opd_item_tensor(opd_item_at(find_results(reply), sample), tensor);
}

bool opd_item_tensor(const opd_item *item, opd_tensor *tensor)
{
    opd_error ignored;

    return opd_item_kind_of(item) == OPD_ITEM_MAP &&
           unpack_tensor(object_of(item), TENSOR_IN_REPLY, SIZE_MAX, tensor, &ignored) == OPD_OK &&
           opd_tensor_check(tensor, &ignored) == OPD_OK;
}
