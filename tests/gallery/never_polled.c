/*
 * Completions are never polled, so the send queue fills.
 *
 * Says: post_send (wr_id 16) on QP {qp} failed with ENOMEM: the send queue of QP {qp} is full
 * with 16 requests
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_rts(&e);
	for (e.wr.wr_id = 0;; e.wr.wr_id++)
		must(!post(&e, IBV_WR_RDMA_WRITE));
}
