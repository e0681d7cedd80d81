/* Small WRITEs to an owner that never polls, and whose memory the kernel opens to nobody. */
#include "harness.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>

/* The first WRITEs each find the owner asleep, which makes a requester try its memory. */
enum { WORDS = 2000, DRIPPED = 300 };

static void closed_owner(int socket)
{
	OK(prctl(PR_SET_DUMPABLE, 0));
	open_responder(socket);
	hear(socket);
	expect_pattern(B.buf, 0, 8 * WORDS);
}

CASE(small_writes_reach_a_closed_owner)
{
	struct process owner = spawn(closed_owner);
	char path[64];

	open_requester(owner.socket);
	snprintf(path, sizeof(path), "/proc/%d/mem", owner.pid);
	refused("opening the owner's memory", open(path, O_RDWR) < 0);
	for (int at = 0; at < WORDS; at++) {
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, at, SGE(A.mr, 8 * at, 8));

		aim(&wr, A.peer.buffer + 8 * at, A.peer.rkey);
		run(wr);
		if (at < DRIPPED)
			usleep(200);
	}
	tell(owner.socket, 0);
	expect_exit(owner);
}
