/*
 * The CQ is too small for the signalled requests outstanding. The driver doubles its size.
 *
 * Says: The event CQ_ERR was raised, and the CQ takes no more completions: CQ 0x1 overran its
 * 4 entries
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	struct ibv_async_event event;

	must(e.init.send_cq = ibv_create_cq(e.context, 2, NULL, NULL, 0));
	must(e.qp = ibv_create_qp(e.pd, &e.init));
	e.attr.dest_qp_num = e.qp->qp_num;
	to_rts(&e);
	for (int left = DEPTH; left; left--)
		must(!post(&e, IBV_WR_RDMA_WRITE));
	must(!ibv_get_async_event(e.context, &event) && event.event_type != IBV_EVENT_CQ_ERR);
}
