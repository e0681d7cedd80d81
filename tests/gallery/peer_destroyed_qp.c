/*
 * The peer has already destroyed its QP.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with RETRY_EXC_ERR: QP {peer_qp} of process {peer_pid}
 * did not answer in 3 tries: there is no such QP on this fabric.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	must(!ibv_destroy_qp(e->qp));
	must(e->qp = ibv_create_qp(e->pd, &e->init));
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
