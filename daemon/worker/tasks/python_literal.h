/* Reads what Python's repr() writes for plain data, as in the metadata of exported models. The text
 * is not trusted. */
#ifndef WORKER_TASKS_PYTHON_LITERAL_H
#define WORKER_TASKS_PYTHON_LITERAL_H

#include "proto/msgpack/pack.h"

enum {
    PYTHON_LITERAL_MAX_DEPTH = 8
};

/* Adds the value to `pack`, or returns false and adds nothing. Tuples become arrays, and a key that
 * is an integer becomes its digits. JSON's true, false and null are understood too. */
bool python_literal_pack(const char *text, struct pack *pack, const char *key);

#endif
