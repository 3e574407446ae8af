#include "client/opctl/output/table.h"

#include <libsmartcols.h>
#include <locale.h>

#include "client/opctl/util/report.h"

/* The library's calls fail only for lack of memory. */
static void check(int result)
{
    if (result < 0) {
        fail_out_of_memory();
    }
}

struct table table_make(size_t columns, const char *const *headings)
{
    struct libscols_table *table = must_have(scols_new_table());

    check(scols_table_set_column_separator(table, "  "));
    check(scols_table_set_termforce(table, SCOLS_TERMFORCE_NEVER));
    check(scols_table_enable_noencoding(table, true)); /* cells are escaped as all our text is */
    for (size_t i = 0; i < columns; i++) {
        bool right = headings[i][0] == '>';

        must_have(scols_table_new_column(table, headings[i] + right, 0,
                                         SCOLS_FL_HIDDEN | (right ? SCOLS_FL_RIGHT : 0)));
    }
    return (struct table){.columns = table};
}

void table_add(struct table *table, size_t count, const char *const *cells)
{
    for (size_t i = 0; i < count; i++) {
        size_t index = table->cell_count++ % scols_table_get_ncols(table->columns);
        struct libscols_column *column = scols_table_get_column(table->columns, index);

        if (index == 0) {
            table->row = must_have(scols_table_new_line(table->columns, NULL));
        }
        check(scols_line_set_data(table->row, index, cells[i][0] ? escaped(cells[i]) : "-"));
        if (cells[i][0]) {
            check(
                scols_column_set_flags(column, scols_column_get_flags(column) & ~SCOLS_FL_HIDDEN));
        }
    }
}

void table_print(struct table *table)
{
    /* The daemon's text is UTF-8 whatever the user's locale. */
    (void)setlocale(LC_CTYPE, "C.UTF-8");
    if (!report_is_json() && table->row) {
        (void)fputs(table->gap_before ? "\n" : "", stdout);
        check(scols_print_table(table->columns));
        (void)fputs(table->gap_after ? "\n" : "", stdout);
    }
    scols_unref_table(table->columns);
    *table = (struct table){0};
}
