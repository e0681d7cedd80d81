/*
 * An unsignalled send has a wrong lkey, and the receives are flushed after it.
 *
 * Says: RECV (wr_id 100) on QP {qp} failed with WR_FLUSH_ERR, since the QP stopped when SEND
 * (wr_id 7) failed with LOC_PROT_ERR: its own memory was refused: key 0x0 is unknown. Use the
 * lkey that registration gave, in host byte order. [10 times]
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_rts(&e);
	for (int id = 100; id < 110; id++)
		must(!post_receive(&e, id));
	e.wr.send_flags = e.sge.lkey = 0;
	must(!post(&e, IBV_WR_SEND));
	for (int left = 11; left; left--)
		await(&e);
	return 1;
}
