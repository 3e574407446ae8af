/* Serves page.html, under a policy that lets the browser run its own script and style, and reach
 * nothing but this daemon. The page holds no data, so it needs no token. */
#include <assert.h>
#include <gnutls/crypto.h>

#include "daemon/server/frontends/http/route_handlers.h"

enum {
    SHA256_BYTES = 32,
};

__asm__(".pushsection .rodata\n"
        "page_html:\n"
        ".incbin \"daemon/server/frontends/http/page.html\"\n"
        ".byte 0\n"
        ".popsection");
extern const char page_html[] __attribute__((visibility("hidden")));

/* Of what lies between the two tags, in base64. */
static bool hash_element(const char *open, const char *close, gnutls_datum_t *hash)
{
    const char *start = strstr(page_html, open);
    const char *end = strstr(page_html, close);
    unsigned char digest[SHA256_BYTES];

    assert(start && end);
    start += strlen(open);
    return gnutls_hash_fast(GNUTLS_DIG_SHA256, start, (size_t)(end - start), digest) == 0 &&
           gnutls_base64_encode2(&(gnutls_datum_t){digest, sizeof digest}, hash) == 0;
}

opd_status serve_page(struct http_exchange *exchange, opd_error *error)
{
    struct http_response *response = &exchange->response;
    gnutls_datum_t script = {0};
    gnutls_datum_t style = {0};
    char *policy = NULL;
    bool made =
        hash_element("<script type=\"module\">", "</script>", &script) &&
        hash_element("<style>", "</style>", &style) &&
        asprintf(&policy,
                 "default-src 'none'; script-src 'sha256-%.*s'; style-src 'sha256-%.*s'; "
                 "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
                 "frame-ancestors 'none'; require-trusted-types-for 'script'",
                 (int)script.size, (char *)script.data, (int)style.size, (char *)style.data) >= 0;

    gnutls_free(script.data);
    gnutls_free(style.data);
    if (!made) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    response->policy = response->heap = policy;
    response->whole = (struct byte_span){page_html, strlen(page_html)};
    response->type = "text/html; charset=utf-8";
    return exchange_finish(exchange, error);
}
