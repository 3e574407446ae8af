#include "daemon/check/check_plugin.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/check/cases.h"
#include "daemon/check/subprocess.h"
#include "proto/util/text.h"

struct check {
    struct registry *registry;
    opd_host *host;
    const struct plugin *plugin;
    struct cases cases;
    struct pack *pack;
};

static const char *const fault_names[] = {
    [FAULT_ERROR] = "error",         [FAULT_WRONG] = "wrong_result", [FAULT_OVERRUN] = "overrun",
    [FAULT_FORMAT] = "false_format", [FAULT_BATCH] = "false_batch",  [FAULT_CRASH] = "crash",
    [FAULT_HANG] = "hang",
};

/* Opens the entry. */
static void pack_signature(struct pack *pack, const struct kernel *kernel, size_t index,
                           const char *verdict, const char *message)
{
    const opd_operand *first = leading_operand(&kernel->table.signatures[index]);

    pack_map(pack, NULL);
    pack_string(pack, "op", kernel->table.op);
    pack_string(pack, "domain", kernel->table.domain);
    pack_string(pack, "kernel", kernel->table.name);
    pack_int(pack, "signature", (int64_t)index);
    pack_string(pack, "layout",
                first->density == OPD_STRIDED ? "strided" : operand_layout_name(first));
    pack_bool(pack, "pitched", first->density == OPD_PITCHED);
    pack_string(pack, "verdict", verdict);
    pack_string(pack, "message", message);
}

static void pack_untried(struct pack *pack, const struct kernel *kernel, bool failed,
                         const char *why)
{
    for (size_t i = 0; i < kernel->table.signature_count; i++) {
        pack_signature(pack, kernel, i, failed ? "failed" : "unchecked", why);
        pack_string(pack, "fault", failed ? fault_names[FAULT_ERROR] : NULL);
        pack_end(pack);
    }
}

/* One dtype that passes says nothing of the others. */
static void pack_passed(struct pack *pack, const struct kernel *kernel, size_t index,
                        const struct signature_result *result)
{
    uint32_t left =
        leading_operand(&kernel->table.signatures[index])->dtypes & ~result->dtypes_agreed;
    const char *separator = " ";
    opd_error note;

    opd_error_set(&note, OPD_OK, "its results were not compared for");
    for (opd_dtype dtype = OPD_FLOAT32; opd_dtype_size(dtype); dtype++) {
        if (left & OPD_BIT(dtype)) {
            error_append(&note, "%s%s", separator, opd_dtype_name(dtype));
            separator = ", ";
        }
    }
    pack_signature(pack, kernel, index, "passed", left ? note.message : NULL);
}

static void pack_result(struct pack *pack, const struct kernel *kernel, const struct family *family,
                        size_t index, const struct signature_result *result)
{
    char refused[sizeof result->refusal + 64];

    (void)snprintf(refused, sizeof refused, "it took no sample, so give --cases%s%s",
                   result->refusals ? "; the last reason: " : "", result->refusal);
    if (result->failures > 0) {
        pack_signature(pack, kernel, index, "failed", result->message);
        pack_string(pack, "fault", fault_names[result->fault]);
        pack_string(pack, "sample", result->sample);
    } else if (result->agreed) {
        pack_passed(pack, kernel, index, result);
    } else {
        pack_signature(pack, kernel, index, "unchecked",
                       result->runs ? "it ran without a fault, but there is nothing to compare its "
                                      "results with; give --cases"
                                    : refused);
    }
    pack_int(pack, "runs", (int64_t)result->runs);
    pack_array(pack, "against");
    if (result->agreed & OPD_BIT(EXPECT_ORACLE)) {
        pack_string(pack, NULL, family->declarations->plugin->table.name);
    }
    if (result->agreed & OPD_BIT(EXPECT_BASELINE)) {
        pack_string(pack, NULL, "other formats");
    }
    if (result->agreed & OPD_BIT(EXPECT_CASE)) {
        pack_string(pack, NULL, "cases");
    }
    pack_end(pack);
    pack_end(pack);
}

static void check_family(struct check *check, const struct family *family)
{
    struct subject *subjects = NULL;
    struct subject **end = &subjects;
    struct pool pool = {0};
    opd_error error;

    for (const struct kernel *kernel = family->kernels; kernel; kernel = kernel->next) {
        if (kernel->plugin != check->plugin) {
            continue;
        }
        if (!family->declarations) {
            pack_untried(
                check->pack, kernel, true,
                "no plugin declares its operator; check the name and the domain, or add --plugins");
            continue;
        }
        if (kernel->table.cpu_features & ~check->host->cpu_features) {
            pack_untried(check->pack, kernel, false, "this CPU lacks a feature that it needs");
            continue;
        }
        *end = must(pool_allocate(&pool, 1, sizeof **end));
        (*end)->kernel = kernel;
        (*end)->results =
            shared_new(kernel->table.signature_count, sizeof(struct signature_result));
        end = &(*end)->next;
    }
    opd_status status = subjects ? subprocess_check(check->registry, check->host, subjects,
                                                    cases_generators(&check->cases, family), &error)
                                 : OPD_OK;

    for (const struct subject *subject = subjects; subject; subject = subject->next) {
        size_t count = subject->kernel->table.signature_count;

        if (status) {
            pack_untried(check->pack, subject->kernel, false, error.message);
        }
        for (size_t i = 0; !status && i < count; i++) {
            pack_result(check->pack, subject->kernel, family, i, &subject->results[i]);
        }
        shared_free(subject->results, count, sizeof(struct signature_result));
    }
    pool_fini(&pool);
}

static void pack_operators(const struct check *check)
{
    pack_array(check->pack, "operators");
    for (const struct family *family = check->registry->families; family; family = family->next) {
        for (const struct declaration *each = family->declarations; each; each = each->next) {
            if (each->plugin == check->plugin) {
                pack_map(check->pack, NULL);
                pack_string(check->pack, "op", family->name);
                pack_string(check->pack, "domain", family->domain);
                pack_int(check->pack, "first_opset", each->table.first_opset);
                pack_end(check->pack);
            }
        }
    }
    pack_end(check->pack);
}

/* Whether their results were right is said of each signature. */
static void pack_cases(const struct check *check)
{
    pack_array(check->pack, "cases");
    for (size_t i = 0; i < check->cases.count; i++) {
        const struct given_case *item = &check->cases.items[i];
        const opd_error *error = &item->outcome->error;

        pack_map(check->pack, NULL);
        pack_string(check->pack, "name", item->name);
        pack_int(check->pack, "runs", (int64_t)item->outcome->runs);
        pack_string(check->pack, "error", error->status ? error->message : NULL);
        pack_end(check->pack);
    }
    pack_end(check->pack);
}

static void pack_report(struct check *check)
{
    struct pack *pack = check->pack;

    pack_success(pack);
    pack_string(pack, "name", check->plugin->table.name);
    pack_string(pack, "version", check->plugin->table.version);
    pack_string(pack, "device", check->plugin->table.device);
    pack_operators(check);
    pack_array(pack, "signatures");
    for (const struct family *family = check->registry->families; family; family = family->next) {
        check_family(check, family);
    }
    pack_end(pack);
    pack_cases(check);
    pack_end(pack);
}

static const struct plugin *find_by_path(const struct registry *registry, const char *path)
{
    const struct plugin *plugin = registry->plugins;

    while (plugin && (!plugin->path || strcmp(plugin->path, path) != 0)) {
        plugin = plugin->next;
    }
    return plugin;
}

/* The plugin comes straight after `reference`, so that an installed copy of it is the one refused.
 */
static opd_status load(struct check *check, const struct plugin_check *job, opd_error *error)
{
    char path[PATH_MAX];

    for (size_t i = 0; i < job->folder_count; i++) {
        (void)snprintf(path, sizeof path, "%s/reference.so", job->folders[i]);
        if (access(path, F_OK) == 0 && registry_load_file(check->registry, path, error)) {
            return error->status;
        }
    }
    if (!realpath(job->file, path)) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "cannot read it: %s", strerror(errno));
    }
    log_init("opd-check", OPD_LOG_ERROR); /* the reply says why it is refused */
    opd_status status = registry_load_file(check->registry, path, error);
    log_init("opd-check", OPD_LOG_WARNING);
    for (size_t i = 0; !status && i < job->folder_count; i++) {
        status = registry_load_folder(check->registry, job->folders[i], error);
    }
    if (status) {
        return status;
    }
    check->plugin = find_by_path(check->registry, path);
    if (!check->plugin || !check->plugin->initialised) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s",
                        check->plugin ? check->plugin->reason : "it was not loaded");
    }
    return OPD_OK;
}

opd_status check_plugin(struct engine *engine, struct registry *registry, opd_host *host,
                        const struct plugin_check *job, struct pack *reply, opd_error *error)
{
    struct check check = {.registry = registry, .host = host, .pack = reply};
    opd_status status = load(&check, job, error);

    status = status ? status : cases_read(&check.cases, engine, check.plugin, job->cases, error);
    if (!status) {
        pack_report(&check);
    }
    cases_fini(&check.cases);
    return status ? error_prefix(error, "%s: ", job->file) : OPD_OK;
}
