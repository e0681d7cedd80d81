/*
 * The move to RTR leaves an attribute out of its mask.
 *
 * Says: modify_qp on QP {qp} failed with EINVAL: the move from INIT to RTR also needs
 * MIN_RNR_TIMER. Add IBV_QP_MIN_RNR_TIMER to the mask
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_init(&e);
	move(&e, IBV_QPS_RTR, TO_RTR & ~IBV_QP_MIN_RNR_TIMER);
}
