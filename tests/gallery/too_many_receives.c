/*
 * One more receive is posted than the QP was made for.
 *
 * Says: post_recv (wr_id 16) on QP {qp} failed with ENOMEM: the receive queue is full with 16
 * requests
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_init(&e);
	for (int id = 0; id <= DEPTH; id++)
		must(!post_receive(&e, id));
}
