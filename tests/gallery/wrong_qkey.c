/*
 * A datagram carries the sender's Q_Key, and not the receiver's. Hangs.
 *
 * Says: A datagram from QP {qp} of process {pid} to QP {peer_qp} was dropped: its Q_Key is
 * 0x2222, and the datagram has 0x1111.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	e->attr.qkey = 0x2222;
	to_rts(e);
	e->sge.length = SIZE;
	must(!post_receive(e, 3));
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_UD, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_SEND);
	return await(&e);
}
