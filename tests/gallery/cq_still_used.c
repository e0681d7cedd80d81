/*
 * A CQ is destroyed before its QP.
 *
 * Says: destroy_cq failed with EBUSY: CQ 0x0 is still used by QP {qp}.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	must(!ibv_destroy_cq(e.cq));
}
