/*
 * The peer never posts a receive, and the sender retries without limit. Hangs.
 *
 * Says: SEND (wr_id 7) on QP {qp} waits without limit, as its rnr_retry is 7: QP {peer_qp} of
 * process {peer_pid} did not take it: no receive is posted.
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	e.attr.rnr_retry = 7;
	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
