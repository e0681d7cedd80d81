/*
 * A UD receive leaves no room for the network header. Hangs.
 *
 * Says: A datagram from QP {qp} of process {pid} to QP {peer_qp} was dropped: the message is
 * 104 bytes, and the posted receive holds 64. Post receives of 104 bytes: the first 40 hold the
 * network header.
 */
#include "gallery.h"

static void prepare(struct end *e)
{
	to_rts(e);
	must(!post_receive(e, 3));
}

int main(void)
{
	struct end e = with_peer(IBV_QPT_UD, prepare);

	to_rts(&e);
	perform(&e, IBV_WR_SEND);
	return await(&e);
}
