/* Turns each function from one 8-bit tensor to another into a Lookup, however many pointwise nodes
 * and roundings spell it out. The table is what those very nodes make of the 256 bytes. */
#ifndef PASSES_LOOKUP_TABLES_H
#define PASSES_LOOKUP_TABLES_H

#include "daemon/engine/passes/rewrite.h"

void make_lookup_tables(struct rewriter *rewriter);

#endif
