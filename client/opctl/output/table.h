/* Aligned columns. A column whose cells are all empty is left out. */
#ifndef OPCTL_TABLE_H
#define OPCTL_TABLE_H

#include "client/opctl/scratch.h"

#include <stdbool.h>

struct table {
    size_t columns;
    size_t count;
    size_t capacity;
    const char **cells; /* the headings first */
};

/* A heading that starts with '>' aligns its column to the right. */
#define TEXTS(...) COUNT_OF(((const char *[]){__VA_ARGS__})), ((const char *[]){__VA_ARGS__})
#define TABLE(...) table_make(TEXTS(__VA_ARGS__))
#define TABLE_ROW(table, ...) table_add(table, TEXTS(__VA_ARGS__))

struct table table_make(size_t columns, const char *const *headings);

/* Cells fill the rows in order. Their text must last until the table is printed. */
void table_add(struct table *table, size_t count, const char *const *cells);

bool table_has_rows(const struct table *table);

/* Prints the table, unless it has no rows, and frees it. */
void table_print(struct table *table);

#endif
