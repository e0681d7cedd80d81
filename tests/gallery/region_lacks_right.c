/*
 * The peer's region may be read, but not written.
 *
 * Says: WRITE (wr_id 7) on QP {qp} failed with REM_ACCESS_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: key {rkey} lacks REMOTE_WRITE: it gives LOCAL_WRITE | REMOTE_READ.
 * Register or bind it with IBV_ACCESS_REMOTE_WRITE.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	must(e->mr = ibv_reg_mr(e->pd, e->mr->addr, SIZE, LOCAL | IBV_ACCESS_REMOTE_READ));
	to_rts(e);
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_RDMA_WRITE);
}
