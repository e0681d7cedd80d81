/*
 * A protection domain is freed with a region left in it.
 *
 * Says: dealloc_pd failed with EBUSY: protection domain 0x0 is still used by the region with
 * key {lkey}.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	must(!ibv_destroy_qp(e.qp));
	must(!ibv_dealloc_pd(e.pd));
}
