/*
 * A send is posted before the QP is connected.
 *
 * Says: post_send (wr_id 7) on QP {qp} failed with EINVAL: QP {qp} is in INIT, and takes this
 * request only from RTS on.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_init(&e);
	perform(&e, IBV_WR_SEND);
}
