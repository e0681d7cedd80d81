/* Shapes of traffic that perftest cannot make, on libibverbs, and their twins on TCP loopback.
 * `traffic WORK SETTING=VALUE...` prints one figure: messages a second. */
#pragma once
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define NEED(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s does not hold (%m)\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

enum { MOST_RANKS = 64, MOST_QPS = 1000, MOST_PIECES = 6 };

struct settings {
    long size, millis;
    /* Scatter entries in each message, and how far the first is from a page's start. */
    long pieces, offset;
    /* Messages go round this many bytes, so that a large figure makes them cold. */
    long span;
    long qps, ranks, threads;
    /* The cores of the first rank and of the second. More ranks are not pinned. */
    long cpu0, cpu1;
    /* Switches. */
    long write, read, both, srq, ud, events;
    /* Both ranks take the first core. */
    long together;
    /* Each of the two cores also has a process that only computes. */
    long busy_cores;
};
extern struct settings settings;

/* What the ranks tell each other, in memory that they share. */
struct card {
    _Alignas(128) _Atomic uint64_t received;
    uint64_t address;
    uint32_t key, port, qps[MOST_QPS];
};
extern struct card *cards;

/* Forks `settings.ranks` processes in all, and gives each its rank. The others end with rank 0. */
int start_ranks(void);
void meet(void);
void pin(int rank);
/* Runs `step`, which says how many steps it made, and gives the rate after a warm-up. */
double rate_of(uint64_t (*step)(void *), void *state);
/* Rank 0 gives the rate of `step`, which the others run until they are ended. */
double race(int rank, uint64_t (*step)(void *), void *state);

double stream(void), exchange(void), pairs(void), tcp_exchange(void);
