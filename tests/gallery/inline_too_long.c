/*
 * An inline send is posted to a QP that was made for none.
 *
 * Says: post_send (wr_id 7) on QP {qp} failed with ENOMEM: the request has 64 inline bytes, and
 * the QP was created for 0. Create the QP with a max_inline_data of 64
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_rts(&e);
	e.wr.send_flags |= IBV_SEND_INLINE;
	perform(&e, IBV_WR_SEND);
}
