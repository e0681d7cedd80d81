/*
 * The peer never posts a receive.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with RNR_RETRY_EXC_ERR: QP {peer_qp} of process
 * {peer_pid} had no receive posted in 3 tries
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
