/* The table of one-node samples. A new operator needs a line, unless its inputs only broadcast. */
#ifndef CHECK_NODE_SPECS_H
#define CHECK_NODE_SPECS_H

/* Ends with NULL. */
extern const char *const node_specs[];

#endif
