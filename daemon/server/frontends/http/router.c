#include "daemon/server/frontends/http/router.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/oip/fields.h"

#define VERSIONS "/versions/"

/* The first that matches counts, so a model named stats needs its version in the path. */
static const struct http_route routes[] = {
    {"GET", "/v2/health/live", RIGHT_NONE, false, serve_live},
    {"GET", "/v2/health/ready", RIGHT_NONE, false, serve_ready},
    {"GET", "/v2", RIGHT_USE, false, serve_server_metadata},
    {"GET", "/v2/models/stats", RIGHT_USE, false, serve_statistics},
    {"POST", "/v2/models/*/infer", RIGHT_USE, true, serve_infer},
    {"POST", "/v2/models/*/classify", RIGHT_USE, true, serve_classify},
    {"POST", "/v2/models/*/detect", RIGHT_USE, true, serve_task},
    {"POST", "/v2/models/*/segment", RIGHT_USE, true, serve_task},
    {"POST", "/v2/models/*/embed", RIGHT_USE, true, serve_task},
    {"POST", "/v2/models/*/render", RIGHT_USE, true, serve_task},
    {"GET", "/v2/models/*", RIGHT_USE, false, serve_metadata},
    {"GET", "/v2/models/*/ready", RIGHT_USE, false, serve_model_ready},
    {"GET", "/v2/models/*/config", RIGHT_USE, false, serve_config},
    {"GET", "/v2/models/*/describe", RIGHT_USE, false, serve_description},
    {"GET", "/v2/models/*/stats", RIGHT_USE, false, serve_statistics},
    {"POST", "/v2/repository/index", RIGHT_USE, false, serve_index},
    {"POST", "/v2/repository/models/*/load", RIGHT_LOAD, false, serve_load},
    {"POST", "/v2/repository/models/*/unload", RIGHT_LOAD, false, serve_unload},
    {"GET", "/metrics", RIGHT_USE, false, serve_metrics},
    {"POST", "/v1/vision/detection", RIGHT_USE, true, serve_detection},
    {"POST", "/v1/vision/custom/list", RIGHT_USE, false, serve_detector_list},
    {"POST", "/v1/vision/custom/*", RIGHT_USE, true, serve_detection},
    {"GET", "/v1/status/ping", RIGHT_NONE, false, serve_ping},
    {"GET", "/v1/server/status/ping", RIGHT_NONE, false, serve_ping},
    {"GET", "/v1/status/updateavailable", RIGHT_NONE, false, serve_update_status},
    {"GET", "/v1/server/status/updateavailable", RIGHT_NONE, false, serve_update_status},
};

/* It takes no prefix, or any path that ends in a slash would be the page. */
static const struct http_route page = {"GET", "/", RIGHT_NONE, false, serve_page};

/* Parts of the paths of Triton's extensions that opd lacks. */
static const struct {
    const char *part;
    const char *extension;
} lacking[] = {
    {"/v2/systemsharedmemory", "system_shared_memory"},
    {"/v2/cudasharedmemory", "cuda_shared_memory"},
    {"/trace/setting", "trace"},
    {"/v2/logging", "logging"},
};

struct capture {
    const char *name;
    size_t name_size;
    const char *version;
    size_t version_size;
};

static bool match(const char *pattern, const char *path, struct capture *capture)
{
    size_t fixed = strcspn(pattern, "*");

    *capture = (struct capture){0};
    if (strncmp(pattern, path, fixed) != 0) {
        return false;
    }
    path += fixed;
    pattern += fixed;
    if (*pattern == '*') {
        pattern++;
        capture->name = path;
        capture->name_size = strcspn(path, "/");
        path += capture->name_size;
        if (strncmp(path, VERSIONS, strlen(VERSIONS)) == 0) {
            capture->version = path + strlen(VERSIONS);
            capture->version_size = strcspn(capture->version, "/");
            path = capture->version + capture->version_size;
        }
    }
    size_t rest = strlen(pattern);
    return (!capture->name || capture->name_size > 0) && strncmp(pattern, path, rest) == 0 &&
           (path[rest] == '\0' || strcmp(path + rest, "/") == 0);
}

static bool begins_route(const char *path)
{
    static const char *const starts[] = {"/v2/models/",       "/v2/health/", "/v2/repository/",
                                         "/metrics/",         "/v1/vision/", "/v1/status/",
                                         "/v1/server/status/"};

    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        if (strncmp(path, starts[i], strlen(starts[i])) == 0) {
            return true;
        }
    }
    return false;
}

/* Whatever a proxy leaves before the route is skipped, unless the proxy could have taken that for
 * another route, which it may guard less. */
static const struct http_route *find(const char *path, struct capture *capture)
{
    for (path = strchr(path, '/'); path; path = strchr(path + 1, '/')) {
        for (size_t i = 0; i < COUNT_OF(routes); i++) {
            if (match(routes[i].path, path, capture)) {
                return &routes[i];
            }
        }
        if (begins_route(path)) {
            break;
        }
    }
    return NULL;
}

static opd_status no_route(const char *path, opd_error *error)
{
    for (size_t i = 0; i < COUNT_OF(lacking); i++) {
        if (strstr(path, lacking[i].part)) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "opd does not have the %s extension",
                            lacking[i].extension);
        }
    }
    return OPD_FAIL(error, OPD_NOT_FOUND,
                    "no route %.200s; models are under /v2/models/NAME, and POST "
                    "/v2/repository/index lists them",
                    path);
}

bool route_takes(const struct http_route *route, const char *method)
{
    return strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

opd_status route_find(const char *method, const char *path, struct http_target *target,
                      opd_error *error)
{
    struct capture capture = {0};

    *target = (struct http_target){.route = strcmp(path, page.path) ? find(path, &capture) : &page};
    target->is_deepstack =
        strstr(target->route ? target->route->path : path, "/v1/vision/") != NULL;
    if (!target->route) {
        return no_route(path, error);
    }
    if (!route_takes(target->route, method)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "this route takes %s, not %.20s",
                        target->route->method, method);
    }
    if (capture.version && version_read((struct byte_span){capture.version, capture.version_size},
                                        &target->version, error)) {
        return error->status;
    }
    if (capture.name) {
        target->model = strndup(capture.name, capture.name_size);
        if (!target->model) {
            return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
        }
    }
    return OPD_OK;
}
