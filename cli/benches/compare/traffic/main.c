/* Settings, processes and the clock. */
#include "traffic.h"
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct settings settings = {
    .size = 8, .millis = 200, .pieces = 1, .qps = 1, .ranks = 2, .threads = 1, .cpu1 = 1};
struct card *cards;
static pthread_barrier_t *barrier;
static pid_t children[MOST_RANKS];

static void *shared(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    NEED(memory != MAP_FAILED);
    return memory;
}

int start_ranks(void) {
    pthread_barrierattr_t across;
    pthread_barrierattr_init(&across);
    pthread_barrierattr_setpshared(&across, PTHREAD_PROCESS_SHARED);
    barrier = shared(sizeof *barrier);
    pthread_barrier_init(barrier, &across, settings.ranks);
    for (int rank = 1; rank < settings.ranks; rank++) {
        NEED((children[rank] = fork()) >= 0);
        if (children[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return rank;
        }
    }
    return 0;
}

void meet(void) { pthread_barrier_wait(barrier); }

static void take_core(long core) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(core, &set);
    NEED(sched_setaffinity(0, sizeof set, &set) == 0);
}

void pin(int rank) {
    if (settings.ranks <= 2) take_core(rank && !settings.together ? settings.cpu1 : settings.cpu0);
}

/* It ends with this process. */
static void start_cpu_burner(long core) {
    pid_t parent = getpid(), burner = fork();
    NEED(burner >= 0);
    if (burner != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    NEED(getppid() == parent);
    take_core(core);
    for (;;) {}
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double run_for(double seconds, uint64_t (*step)(void *), void *state) {
    uint64_t steps = 0, before = 0, calls = 1;
    double start = now(), spent = 0;
    /* It ends as a message does, since a long one takes much of the time. */
    while (spent < seconds || steps == before) {
        before = steps;
        for (uint64_t call = 0; call < calls; call++) steps += step(state);
        spent = now() - start;
        /* The clock is read ever less often, so that it is no part of the figure. */
        calls *= spent < seconds / 64 ? 2 : 1;
    }
    return steps / spent;
}

double rate_of(uint64_t (*step)(void *), void *state) {
    run_for(settings.millis / 4e3, step, state);
    return run_for(settings.millis / 1e3, step, state);
}

double race(int rank, uint64_t (*step)(void *), void *state) {
    pin(rank);
    meet();
    while (rank != 0) step(state);
    double rate = rate_of(step, state);
    /* All stop before any dies, so that none sees a failure. */
    for (int other = 1; other < settings.ranks; other++) kill(children[other], SIGSTOP);
    for (int other = 1; other < settings.ranks; other++) waitpid(children[other], NULL, WUNTRACED);
    for (int other = 1; other < settings.ranks; other++) kill(children[other], SIGKILL);
    for (int other = 1; other < settings.ranks; other++) waitpid(children[other], NULL, 0);
    return rate;
}

static void take(const char *word) {
#define SETTING(name) \
    if (sscanf(word, #name "=%ld", &settings.name) == 1) return;
    SETTING(size) SETTING(millis) SETTING(pieces) SETTING(offset) SETTING(span) SETTING(qps)
    SETTING(ranks) SETTING(threads) SETTING(cpu0) SETTING(cpu1) SETTING(write) SETTING(read)
    SETTING(both) SETTING(srq) SETTING(ud) SETTING(events) SETTING(together) SETTING(busy_cores)
    fprintf(stderr, "%s is no setting\n", word);
    exit(2);
}

int main(int count, char **words) {
    static const struct {
        const char *name;
        double (*run)(void);
    } works[] = {{"stream", stream}, {"exchange", exchange}, {"pairs", pairs},
                 {"tcp-exchange", tcp_exchange}};
    for (int at = 2; at < count; at++) take(words[at]);
    NEED(settings.ranks <= MOST_RANKS && settings.qps <= MOST_QPS && settings.pieces <= MOST_PIECES);
    cards = shared(MOST_RANKS * sizeof *cards);
    if (settings.busy_cores) start_cpu_burner(settings.cpu0), start_cpu_burner(settings.cpu1);
    /* A rank that fails leaves the others waiting. */
    alarm(60);
    for (size_t at = 0; count > 1 && at < sizeof works / sizeof *works; at++)
        if (strcmp(words[1], works[at].name) == 0) return printf("%f\n", works[at].run()) < 0;
    fprintf(stderr, "usage: traffic WORK SETTING=VALUE...\n");
    return 2;
}
