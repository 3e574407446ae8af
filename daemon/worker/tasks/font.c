#include "daemon/worker/tasks/font.h"

#include <fontconfig/fontconfig.h>
#include <ft2build.h>
#include <stdlib.h>
#include <string.h>
#include FT_FREETYPE_H

#include "daemon/base/memory.h"
#include "daemon/base/size.h"

struct font {
    FcConfig *config;
    FcFontSet *choices; /* the best first */
    FT_Library library; /* which owns the faces */
    FT_Face *faces;     /* for each choice, once it is needed */
    int size;
};

/* Hebrew to Sinhala, Tibetan and Myanmar, Khmer and Mongolian, and the presentation forms. */
static bool needs_shaping(FcChar32 character)
{
    static const FcChar32 ranges[][2] = {
        {0x590, 0xdff}, {0xf00, 0x109f}, {0x1780, 0x18af}, {0xfb1d, 0xfdff}, {0xfe70, 0xfefe}};
    bool needs = false;

    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        needs |= character >= ranges[i][0] && character <= ranges[i][1];
    }
    return needs;
}

static FcFontSet *sort_fonts(FcConfig *config)
{
    FcPattern *wanted = FcNameParse((const FcChar8 *)"sans-serif:outline=true:color=false");
    FcFontSet *sorted = NULL;
    FcResult result;

    if (wanted && FcConfigSubstitute(config, wanted, FcMatchPattern)) {
        FcDefaultSubstitute(wanted);
        sorted = FcFontSort(config, wanted, FcTrue, NULL, &result);
    }
    if (wanted) {
        FcPatternDestroy(wanted);
    }
    return sorted;
}

/* Nothing is kept between drawings, so a worker that draws none pays nothing, and a new font needs
 * no restart. */
opd_status font_open(struct font **font, int size, opd_error *error)
{
    struct font *own = *font = calloc(1, sizeof *own);

    if (!own || FT_Init_FreeType(&own->library)) {
        return FAIL_NO_MEMORY(error);
    }
    own->size = size;
    own->config = FcInitLoadConfigAndFonts();
    own->choices = own->config ? sort_fonts(own->config) : NULL;
    if (!own->choices || own->choices->nfont == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "drawing needs a font, and the worker's machine has none; install one, "
                        "such as the package fonts-dejavu-core");
    }
    own->faces = calloc((size_t)own->choices->nfont, sizeof(FT_Face));
    return own->faces ? OPD_OK : FAIL_NO_MEMORY(error);
}

void font_close(struct font *font)
{
    if (!font) {
        return;
    }
    (void)FT_Done_FreeType(font->library);
    if (font->choices) {
        FcFontSetDestroy(font->choices);
    }
    if (font->config) {
        FcConfigDestroy(font->config);
    }
    free(font->faces);
    free(font);
}

static FT_Face face_with(struct font *font, int choice, FcChar32 character)
{
    const FcPattern *pattern = font->choices->fonts[choice];
    FT_Face *face = &font->faces[choice];
    FcCharSet *characters;
    FcChar8 *file;
    int index;

    if (FcPatternGetCharSet(pattern, FC_CHARSET, 0, &characters) ||
        !FcCharSetHasChar(characters, character) ||
        FcPatternGetString(pattern, FC_FILE, 0, &file) ||
        FcPatternGetInteger(pattern, FC_INDEX, 0, &index) ||
        (!*face && FT_New_Face(font->library, (const char *)file, index, face))) {
        return NULL;
    }
    return FT_Set_Pixel_Sizes(*face, 0, (FT_UInt)font->size) ? NULL : *face;
}

/* Takes a character off the text. NULL if it cannot be drawn. */
static FT_GlyphSlot next_glyph(struct font *font, const char **text)
{
    FcChar32 character;
    int bytes = FcUtf8ToUcs4((const FcChar8 *)*text, &character, (int)strlen(*text));

    for (int i = 0; bytes > 0 && !needs_shaping(character) && i < font->choices->nfont; i++) {
        FT_Face face = face_with(font, i, character);

        if (face &&
            !FT_Load_Char(face, character,
                          FT_LOAD_RENDER | FT_LOAD_NO_BITMAP | FT_LOAD_TARGET_LIGHT) &&
            face->glyph->bitmap.pixel_mode == FT_PIXEL_MODE_GRAY) {
            *text += bytes;
            return face->glyph;
        }
    }
    return NULL;
}

static int64_t advance_of(FT_GlyphSlot glyph)
{
    return (glyph->advance.x + 32) / 64;
}

int64_t font_measure(struct font *font, const char *text)
{
    int64_t width = 0;

    for (FT_GlyphSlot glyph; *text && (glyph = next_glyph(font, &text));) {
        width += advance_of(glyph);
    }
    return *text ? -1 : width;
}

static void darken(struct result_picture *picture, const FT_Bitmap *ink, int64_t left, int64_t top)
{
    int64_t width = picture->size[AXIS_X];

    for (int64_t y = top < 0 ? 0 : top; y < top + ink->rows && y < picture->size[AXIS_Y]; y++) {
        for (int64_t x = left < 0 ? 0 : left; x < left + ink->width && x < width; x++) {
            uint8_t *pixel = picture->data + 3 * (y * width + x);
            int clear = 255 - ink->buffer[(y - top) * ink->pitch + x - left];

            for (int channel = 0; channel < 3; channel++) {
                pixel[channel] = (uint8_t)(pixel[channel] * clear / 255);
            }
        }
    }
}

void font_write(struct font *font, const char *text, struct result_picture *picture, int64_t x,
                int64_t y)
{
    for (FT_GlyphSlot glyph; *text && (glyph = next_glyph(font, &text)); x += advance_of(glyph)) {
        darken(picture, &glyph->bitmap, x + glyph->bitmap_left, y - glyph->bitmap_top);
    }
}
