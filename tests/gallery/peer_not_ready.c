/*
 * The send does not wait for the peer's move to RTR.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with RETRY_EXC_ERR: QP {peer_qp} of process {peer_pid}
 * did not answer in 3 tries: it is in INIT, and answers only from RTR on.
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_init);

	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
