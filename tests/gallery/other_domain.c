/*
 * The buffer is registered in a protection domain other than the QP's.
 *
 * Says: SEND (wr_id 7) on QP {qp} failed with LOC_PROT_ERR: its own memory was refused: key
 * {key} belongs to protection domain 0x1, and the QP to 0x0.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	e.sge.lkey = ibv_reg_mr(ibv_alloc_pd(e.context), e.mr->addr, SIZE, LOCAL)->lkey;
	show("key", e.sge.lkey);
	to_rts(&e);
	perform(&e, IBV_WR_SEND);
}
