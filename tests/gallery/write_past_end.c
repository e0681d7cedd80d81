/*
 * A WRITE is one byte too far into its region.
 *
 * Says: WRITE (wr_id 7) on QP {qp} failed with REM_ACCESS_ERR: the 64-byte range at {target}
 * ends 1 byte past the 4096-byte region that process {peer_pid} registered at {region} (rkey
 * {rkey})
 *
 * Says: process {peer_pid}: QP {peer_qp} stopped with the event QP_ACCESS_ERR: it refused a
 * RDMA_WRITE from QP {qp} of process {pid}
 */
#include "gallery.h"

int main(void)
{
	struct end e = with_peer(IBV_QPT_RC, to_rts);

	to_rts(&e);
	e.peer.address += SIZE - 63;
	show("target", e.peer.address);
	perform(&e, IBV_WR_RDMA_WRITE);
}
