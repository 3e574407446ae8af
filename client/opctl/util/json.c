#include "client/opctl/util/json.h"

#include "client/opctl/util/arena.h"

#include <inttypes.h>
#include <math.h>

json_t *json_from_text(const char *text)
{
    json_t *string = json_string(text);

    return string ? string : json_string(escaped(text));
}

json_t *json_from_error(opd_status status, const char *message)
{
    return json_pack("{s:s, s:o}", "code", opd_status_name(status), "message",
                     json_from_text(message));
}

json_t *json_from_double(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *json_from_ints(int count, const int64_t *values)
{
    json_t *array = json_array();

    for (int i = 0; i < count; i++) {
        json_array_append_new(array, json_integer(values[i]));
    }
    return array;
}

static json_t *from_container(const opd_item *item, json_t *container)
{
    for (size_t i = 0; i < opd_item_count(item); i++) {
        const opd_item *member = opd_item_at(item, i);

        if (opd_item_kind_of(member) == OPD_ITEM_BYTES) {
            continue;
        }
        if (json_is_array(container)) {
            json_array_append_new(container, json_from_item(member));
        } else {
            json_object_set_new(container, opd_item_key(item, i), json_from_item(member));
        }
    }
    return container;
}

json_t *json_from_item(const opd_item *item)
{
    switch (opd_item_kind_of(item)) {
    case OPD_ITEM_BOOL:
        return json_boolean(opd_item_bool(item, false));
    case OPD_ITEM_INT:
        return json_integer(opd_item_int(item, INT64_MAX));
    case OPD_ITEM_DOUBLE:
        return json_from_double(opd_item_double(item, NAN));
    case OPD_ITEM_STRING:
        return json_from_text(opd_item_string(item, ""));
    case OPD_ITEM_LIST:
        return from_container(item, json_array());
    case OPD_ITEM_MAP:
        return from_container(item, json_object());
    default:
        return json_null();
    }
}

json_t *json_from_reply(opd_reply *reply)
{
    json_t *json = json_from_item(opd_reply_root(reply));

    opd_reply_free(reply);
    return json;
}

static const char *container_text(const json_t *container)
{
    const char *text = "";
    const char *key;
    json_t *member;
    size_t index;

    json_array_foreach (container, index, member) {
        text = arena_join(text, ",", json_text(member));
    }
    json_object_foreach ((json_t *)container, key, member) {
        text = arena_join(text, " ", arena_text("%s=%s", key, json_text(member)));
    }
    return text;
}

const char *json_text(const json_t *value)
{
    if (json_is_string(value)) {
        return arena_text("%s", json_string_value(value));
    }
    if (json_is_integer(value)) {
        return arena_text("%" PRId64, (int64_t)json_integer_value(value));
    }
    if (json_is_real(value)) {
        return arena_text("%.6g", json_real_value(value));
    }
    if (json_is_boolean(value)) {
        return json_is_true(value) ? "yes" : "no";
    }
    return container_text(value);
}

const char *field_text(const json_t *object, const char *key)
{
    return json_text(json_object_get(object, key));
}

const char *field_shape(const json_t *object, const char *key)
{
    const json_t *shape = json_object_get(object, key);

    return json_is_array(shape) ? arena_text("[%s]", json_text(shape)) : "any";
}

int64_t field_int(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

double field_double(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

bool field_is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

void field_add(json_t *object, const char *key, int64_t amount)
{
    json_object_set_new(object, key, json_integer(field_int(object, key) + amount));
}
