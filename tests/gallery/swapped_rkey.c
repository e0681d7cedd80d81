/*
 * The rkey is left in network byte order.
 *
 * Says: WRITE (wr_id 7) on QP {qp} failed with REM_ACCESS_ERR: QP {peer_qp} of process
 * {peer_pid} refused it: key {swapped} is unknown.
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	to_rts(&e);
	e.peer.rkey = htobe32(e.peer.rkey);
	show("swapped", e.peer.rkey);
	perform(&e, IBV_WR_RDMA_WRITE);
}
