/* SPDX-License-Identifier: MIT */

#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <err.h>

#define must(call) ({                   \
    long result_ = (call);              \
                                        \
    if ( result_ < 0 )                  \
        err(1, "%s", #call);            \
    result_;                            \
})

/* Runs the named loop, such as "fork".  Exits if any data comes back wrong. */
void run_loop(const char *name, int rounds);

#endif
