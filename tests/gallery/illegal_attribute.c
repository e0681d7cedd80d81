/*
 * The retry count does not fit its three bits.
 *
 * Says: modify_qp on QP {qp} failed with EINVAL: retry_cnt is 10, and the limit is 7.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	e.attr.retry_cnt = 10;
	to_rts(&e);
}
