/*
 * The peer's region has every right, but its QP has none.
 *
 * Says: WRITE (wr_id 7) on QP {qp} failed with REM_ACCESS_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: the QP's access flags lack REMOTE_WRITE. Add IBV_ACCESS_REMOTE_WRITE
 * to the responder's qp_access_flags.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	e->attr.qp_access_flags = 0;
	to_rts(e);
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_RDMA_WRITE);
}
