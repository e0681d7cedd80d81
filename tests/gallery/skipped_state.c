/*
 * A QP is moved to RTS without passing RTR.
 *
 * Says: modify_qp on QP {qp} failed with EINVAL: a QP cannot move from INIT to RTS.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	to_init(&e);
	move(&e, IBV_QPS_RTS, TO_RTS);
}
