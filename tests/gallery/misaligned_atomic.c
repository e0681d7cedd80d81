/*
 * An atomic names a word that is not aligned.
 *
 * Says: FAA (wr_id 7) on QP {qp} failed with REM_INV_REQ_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: an atomic's address must be a multiple of 8, and {target} is not.
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	to_rts(&e);
	e.sge.length = 8;
	e.peer.address += 4;
	show("target", e.peer.address);
	perform(&e, IBV_WR_ATOMIC_FETCH_AND_ADD);
}
