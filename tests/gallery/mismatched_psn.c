/*
 * Each end puts its own PSN in both attributes.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with RETRY_EXC_ERR: QP {peer_qp} of process {peer_pid}
 * did not answer in 3 tries: it expects PSN 0x222 and got 0x111; its rq_psn must equal the
 * sender's sq_psn.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	e->attr.sq_psn = e->attr.rq_psn = 0x222;
	to_rts(e);
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	e.attr.sq_psn = e.attr.rq_psn = 0x111;
	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
