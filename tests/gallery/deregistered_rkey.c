/*
 * The peer deregisters its region before the READ comes.
 *
 * Says: READ (wr_id 7) on QP {qp} failed with REM_ACCESS_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: key {rkey} has been deregistered
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	to_rts(e);
	must(!ibv_dereg_mr(e->mr));
	e->mr = NULL;
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_RDMA_READ);
}
