/*
 * A region that peers may write lacks the local right.
 *
 * Says: reg_mr failed with EINVAL: REMOTE_WRITE also needs LOCAL_WRITE.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	must(ibv_reg_mr(e.pd, e.mr->addr, SIZE, IBV_ACCESS_REMOTE_WRITE));
}
