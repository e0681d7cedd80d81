/* What the harness's files share, and cases do not need. */
#include "../harness.h"

/* Starts the reason for a failure. It is empty except in a peer. */
extern const char *speaker;

/* Leads from A to B, once ud_pair() has made it. */
extern struct ibv_ah *ah;

struct address address_of(const struct end *e);

/* After use_one_cpu(), brings any threads that a device has started to that CPU too. */
void confine_device_threads(void);

/* Called after a fork, so that no process outlives a case that failed or hung. */
void die_with(pid_t parent);
