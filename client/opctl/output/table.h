/* Aligned columns. A column whose cells are all empty is left out. */
#ifndef OPCTL_OUTPUT_TABLE_H
#define OPCTL_OUTPUT_TABLE_H

#include "client/opctl/util/arena.h"

#include <stdbool.h>

struct table {
    struct libscols_table *columns;
    struct libscols_line *row; /* the last */
    size_t cell_count;
    bool gap_before; /* an empty line, unless it has no rows */
    bool gap_after;
};

/* A heading that starts with '>' aligns its column to the right. */
#define TEXTS(...) COUNT_OF(((const char *[]){__VA_ARGS__})), ((const char *[]){__VA_ARGS__})
#define TABLE(...) table_make(TEXTS(__VA_ARGS__))
#define TABLE_ROW(table, ...) table_add(table, TEXTS(__VA_ARGS__))

struct table table_make(size_t columns, const char *const *headings);

/* Cells fill the rows in order. */
void table_add(struct table *table, size_t count, const char *const *cells);

/* Prints the table, unless it has no rows, and frees it. */
void table_print(struct table *table);

#endif
