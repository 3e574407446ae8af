/* Mutates messages as trees. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "proto/msgpack/unpack.h"
#include "tests/fuzz/fuzz.h"

enum {
    MOST_VALUES = 1024,
    MOST_DATA = 16 << 10, /* of one tensor */
};

struct mutation {
    unsigned seed;
    msgpack_zone *zone;
    msgpack_object *values[MOST_VALUES];
    size_t count;
};

static size_t below(struct mutation *mutation, size_t bound)
{
    return (size_t)rand_r(&mutation->seed) % bound;
}

#define PICK(mutation, array) ((array)[below(mutation, COUNT_OF(array))])

static void *copy(struct mutation *mutation, const void *data, size_t size, size_t capacity)
{
    void *memory = msgpack_zone_malloc(mutation->zone, capacity + 1);

    REQUIRE(memory);
    memset(memory, 0, capacity);
    return size > 0 ? memcpy(memory, data, size_min(size, capacity)) : memory;
}

static void collect(struct mutation *mutation, msgpack_object *object)
{
    if (mutation->count < MOST_VALUES) {
        mutation->values[mutation->count++] = object;
    }
    for (size_t i = 0; object->type == MSGPACK_OBJECT_ARRAY && i < object->via.array.size; i++) {
        collect(mutation, &object->via.array.ptr[i]);
    }
    for (size_t i = 0; object->type == MSGPACK_OBJECT_MAP && i < object->via.map.size; i++) {
        collect(mutation, &object->via.map.ptr[i].val);
    }
}

static int64_t other_int(struct mutation *mutation, int64_t value)
{
    static const int64_t edges[] = {
        0,         1,         -1,        15,        16,        17,
        33,        64,        255,       65536,     INT32_MAX, INT32_MIN,
        INT64_MAX, INT64_MIN, 1LL << 31, 1LL << 32, 1LL << 62, -INT64_MAX,
    };

    switch (below(mutation, 4)) {
    case 0:
        return PICK(mutation, edges);
    case 1:
        return (int64_t)((uint64_t)value + below(mutation, 5) - 2);
    default:
        return (int64_t)below(mutation, 12) - 2;
    }
}

static double other_float(struct mutation *mutation)
{
    static const double edges[] = {0, 1, -1, 0.5, 2.5, 1e-30, 1e10, 3e38, -3e38, INFINITY, NAN};

    return PICK(mutation, edges);
}

static void change_text(struct mutation *mutation, msgpack_object_str *text)
{
    /* A word is replaced by another of its line. */
    static const char *const families[] = {
        " float32 float16 bfloat16 float64 int8 uint8 int16 int32 int64 bool uint16 uint32 uint64 ",
        " contiguous column_major channels_last_1d channels_last channels_last_3d preserve any ",
        " reference simd xnnpack ",
        " NOTSET VALID SAME_UPPER SAME_LOWER ",
        " nearest linear cubic bilinear bicubic ",
        " half_pixel half_pixel_symmetric pytorch_half_pixel align_corners tf_crop_and_resize ",
        " round_prefer_floor round_prefer_ceil floor ceil ",
        " stretch not_larger not_smaller ",
        " constant reflect edge wrap ",
        " zeros border reflection ",
        " none add mul max min avg tanh ",
        " DCR CRD ",
        " LEFT RIGHT ",
    };
    char word[32];

    (void)snprintf(word, sizeof word, " %.*s ", (int)text->size, text->ptr);
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (strstr(families[i], word)) {
            const char *start = families[i] + 1 + below(mutation, strlen(families[i]) - 1);

            while (start[-1] != ' ') {
                start--;
            }
            *text = (msgpack_object_str){(uint32_t)strcspn(start, " "), start};
            return;
        }
    }
    uint8_t *bytes = copy(mutation, text->ptr, text->size, text->size + 8);
    text->size = (uint32_t)LLVMFuzzerMutate(bytes, text->size, text->size + 8);
    text->ptr = (char *)bytes;
}

/* Small tensors hold shapes, axes, indices and scales. */
static void change_data(struct mutation *mutation, msgpack_object_bin *bin)
{
    char *bytes = copy(mutation, bin->ptr, bin->size, bin->size);
    int64_t whole = other_int(mutation, 0);
    float real = (float)other_float(mutation);
    bool as_int = below(mutation, 3) > 0;
    size_t size = as_int ? sizeof whole : sizeof real;

    if (bin->size >= size) {
        memcpy(bytes + below(mutation, bin->size / size) * size, as_int ? (void *)&whole : &real,
               size);
    } else if (bin->size > 0) {
        (void)LLVMFuzzerMutate((uint8_t *)bytes, bin->size, bin->size);
    }
    bin->ptr = bytes;
}

/* Drops an item, repeats one, or swaps two. */
static void change_array(struct mutation *mutation, msgpack_object_array *array)
{
    size_t size = array->size;
    msgpack_object *items =
        copy(mutation, array->ptr, size * sizeof *items, (size + 1) * sizeof *items);

    items[size] = (msgpack_object){MSGPACK_OBJECT_POSITIVE_INTEGER, {.u64 = 1}};
    size_t a = below(mutation, size_max(size, 1));
    size_t b = below(mutation, size_max(size, 1));
    msgpack_object chosen = items[a];
    switch (size == 0 ? 0 : below(mutation, 3)) {
    case 0:
        items[size++] = chosen;
        break;
    case 1:
        memmove(&items[a], &items[a + 1], (--size - a) * sizeof *items);
        break;
    default:
        items[a] = items[b];
        items[b] = chosen;
        break;
    }
    *array = (msgpack_object_array){(uint32_t)size, items};
}

static void change(struct mutation *mutation, msgpack_object *object)
{
    switch (below(mutation, 12) == 0 ? MSGPACK_OBJECT_MAP : object->type) {
    case MSGPACK_OBJECT_NIL:
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        object->via.i64 = other_int(mutation, object->type ? object->via.i64 : 0);
        object->type =
            object->via.i64 < 0 ? MSGPACK_OBJECT_NEGATIVE_INTEGER : MSGPACK_OBJECT_POSITIVE_INTEGER;
        break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        object->via.f64 = other_float(mutation);
        break;
    case MSGPACK_OBJECT_BOOLEAN:
        object->via.boolean = !object->via.boolean;
        break;
    case MSGPACK_OBJECT_STR:
        change_text(mutation, &object->via.str);
        break;
    case MSGPACK_OBJECT_BIN:
        change_data(mutation, &object->via.bin);
        break;
    case MSGPACK_OBJECT_ARRAY:
        change_array(mutation, &object->via.array);
        break;
    default:
        *object = (msgpack_object){.type = MSGPACK_OBJECT_NIL};
        break;
    }
}

/* Inputs must mostly agree in their dtypes and in some sizes, so equal values change together. */
static void change_all(struct mutation *mutation, msgpack_object *object)
{
    msgpack_object before = *object;

    change(mutation, object);
    if (before.type != MSGPACK_OBJECT_STR && before.type != MSGPACK_OBJECT_POSITIVE_INTEGER) {
        return;
    }
    /* The first two are the message and its version. */
    for (size_t i = 2; i < mutation->count; i++) {
        if (msgpack_object_equal(*mutation->values[i], before)) {
            *mutation->values[i] = *object;
        }
    }
}

static void mend_tensor(struct mutation *mutation, const msgpack_object *map)
{
    const msgpack_object *shape = unpack_find(map, "shape");
    msgpack_object *data = (msgpack_object *)unpack_find(map, "data");
    size_t size = 0;

    if (!shape || shape->type != MSGPACK_OBJECT_ARRAY || !data ||
        data->type != MSGPACK_OBJECT_BIN || unpack_find(map, "strides")) {
        return;
    }
    for (opd_dtype dtype = OPD_DTYPE_NONE + 1; opd_dtype_size(dtype) > 0; dtype++) {
        bool named = unpack_equals(unpack_find(map, "dtype"), opd_dtype_name(dtype));

        size = named ? opd_dtype_size(dtype) : size;
    }
    for (size_t i = 0; i < shape->via.array.size; i++) {
        int64_t length = 0;

        (void)unpack_int(&shape->via.array.ptr[i], &length);
        size = size_multiply(size, (size_t)length);
    }
    if (size <= MOST_DATA) {
        data->via.bin.ptr = copy(mutation, data->via.bin.ptr, data->via.bin.size, size);
        data->via.bin.size = (uint32_t)size;
    }
}

static void mutate(struct mutation *mutation, msgpack_object *message)
{
    collect(mutation, message);
    if (mutation->count > 1) {
        msgpack_object *chosen = mutation->values[1 + below(mutation, mutation->count - 1)];

        (below(mutation, 3) ? change : change_all)(mutation, chosen);
    }
    mutation->count = 0;
    collect(mutation, message);
    for (size_t i = 0; i < mutation->count; i++) {
        mend_tensor(mutation, mutation->values[i]);
    }
}

size_t fuzz_mutate_message(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    struct mutation mutation = {.seed = seed};
    msgpack_unpacked unpacked;
    msgpack_sbuffer bytes;
    msgpack_packer packer;
    opd_error error;

    msgpack_sbuffer_init(&bytes);
    msgpack_packer_init(&packer, &bytes, msgpack_sbuffer_write);
    if (!unpack_message(&unpacked, data, size, MOST_VALUES, &error) && below(&mutation, 8) > 0) {
        mutation.zone = unpacked.zone;
        mutate(&mutation, &unpacked.data);
        REQUIRE(msgpack_pack_object(&packer, unpacked.data) == 0);
    }
    if (bytes.size > 0 && bytes.size <= capacity) {
        size = bytes.size;
        memcpy(data, bytes.data, size);
    } else {
        size = LLVMFuzzerMutate(data, size, capacity);
    }
    msgpack_unpacked_destroy(&unpacked);
    msgpack_sbuffer_destroy(&bytes);
    return size;
}
