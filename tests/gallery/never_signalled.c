/*
 * No request is signalled, and the program polls for room that never comes.
 *
 * Says: post_send (wr_id 7) on QP {qp} failed with ENOMEM: the send queue is full with 16
 * unsignalled requests, so no completion will ever free it. Set IBV_SEND_SIGNALED on at least
 * one request in every 16, and poll for it. [100000 times]
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	struct ibv_wc wc;

	to_rts(&e);
	e.wr.send_flags = 0;
	for (int refusals = 0; refusals < 100000;)
		if (post(&e, IBV_WR_RDMA_WRITE) == ENOMEM)
			refusals += !ibv_poll_cq(e.cq, 1, &wc);
	return 1;
}
