/*
 * The peer is let go before the last request.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with RETRY_EXC_ERR: QP {peer_qp} of process {peer_pid}
 * did not answer in 3 tries: its process has exited
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	to_rts(&e);
	part();
	perform(&e, IBV_WR_SEND);
}
