/* A picture, through the checks of its header, the decoders, resizing and normalising. The input is
 * a whole request, or else an image file and one last byte that picks the model. The models are
 * 0.onnx onwards, in the folder $OPD_FUZZ_MODELS. */
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "daemon/base/size.h"
#include "proto/messages/preprocess.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rig.h"

enum {
    MOST_PIXELS = 1 << 16,
    PNG_SIGNATURE = 8,
    PNG_CHUNK_FRAME = 12, /* length, type and checksum */
};

/* One for each of the models that seeds.py writes. */
static const struct recipe {
    enum fit fit;
    enum interpolation interpolation;
    enum color color;
    bool antialias;
} recipes[] = {
    {FIT_CROP, INTERPOLATION_BILINEAR, COLOR_RGB, true},
    {FIT_LETTERBOX, INTERPOLATION_BICUBIC, COLOR_RGB, true},
    {FIT_STRETCH, INTERPOLATION_AREA, COLOR_GRAY, true},
    {FIT_CROP, INTERPOLATION_LANCZOS, COLOR_BGR, true},
    {FIT_NONE, INTERPOLATION_NEAREST, COLOR_RGB, false},
    {FIT_STRETCH, INTERPOLATION_BILINEAR, COLOR_RGB, false},
};

static void load(unsigned number)
{
    const char *folder = getenv("OPD_FUZZ_MODELS");
    struct preprocess preprocess = preprocess_defaults;
    char path[PATH_MAX];
    struct pack message;

    REQUIRE(folder);
    (void)snprintf(path, sizeof path, "%s/%u.onnx", folder, number);
    preprocess.fit = recipes[number].fit;
    preprocess.interpolation = recipes[number].interpolation;
    preprocess.color = recipes[number].color;
    preprocess.antialias = recipes[number].antialias;
    preprocess.max_pixels = MOST_PIXELS;

    pack_init(&message);
    pack_map(&message, NULL);
    pack_string(&message, "type", "load");
    pack_int(&message, "model", 1 + number);
    pack_string(&message, "path", path);
    pack_map(&message, "settings");
    pack_array(&message, "inputs");
    pack_map(&message, NULL);
    preprocess_pack(&preprocess, SETTING_ALL, &message);
    pack_end(&message);
    pack_end(&message);
    pack_end(&message);
    rig_load(&message);
}

/* A changed chunk would otherwise end at its checksum. */
static void mend_png(uint8_t *file, size_t size)
{
    uint32_t word;

    for (size_t at = PNG_SIGNATURE; at + PNG_CHUNK_FRAME <= size && file[0] == 0x89;) {
        memcpy(&word, file + at, sizeof word);
        size_t length = be32toh(word);
        if (length > size - at - PNG_CHUNK_FRAME) {
            return;
        }
        word = htobe32((uint32_t)crc32(0, file + at + 4, (unsigned)length + 4));
        memcpy(file + at + 8 + length, &word, sizeof word);
        at += length + PNG_CHUNK_FRAME;
    }
}

static void run_file(unsigned model, const uint8_t *file, size_t size)
{
    struct pack request;

    pack_init(&request);
    pack_map(&request, NULL);
    pack_int(&request, "v", PROTOCOL_VERSION);
    pack_string(&request, "method", "infer");
    pack_string(&request, "model", "any");
    pack_map(&request, "inputs");
    pack_map(&request, "x");
    uint8_t *bytes = pack_bin(&request, "image", size);
    REQUIRE(bytes);
    mend_png(memcpy(bytes, file, size), size);
    pack_end(&request);
    pack_end(&request);
    pack_end(&request);
    rig_run(1 + model, request.data, request.size);
    pack_fini(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static unsigned models;
    struct request request;
    opd_error error;

    while (models < COUNT_OF(recipes)) {
        load(models++);
    }
    if (!request_parse(&request, data, size, rig_worker()->engine.max_bytes, &error)) {
        if (request.method == METHOD_INFER) {
            rig_run(1 + (unsigned char)request.model[0] % models, data, size);
        }
    } else if (size > 0) {
        run_file(data[size - 1] % models, data, size - 1);
    }
    request_fini(&request);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    return fuzz_mutate_message(data, size, capacity, seed);
}
