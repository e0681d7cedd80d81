/*
 * The message is longer than the receive that waits for it.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with REM_INV_REQ_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: the message is 100 bytes, and the posted receive holds 64.
 *
 * Says: process {peer_pid}: RECV (wr_id 3) on QP {peer_qp} failed with LOC_LEN_ERR: it refused
 * a SEND from QP {qp} of process {pid}: the message is 100 bytes
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	to_rts(e);
	must(!post_receive(e, 3));
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, prepare);

	to_rts(&e);
	e.sge.length = 100;
	perform(&e, IBV_WR_SEND);
}
