/*
 * A UD QP is given an RC QP's attribute.
 *
 * Says: modify_qp on QP {qp} failed with EINVAL: the move from RESET to INIT on UD does not
 * take ACCESS_FLAGS. Take IBV_QP_ACCESS_FLAGS out of the mask.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_UD);

	move(&e, IBV_QPS_INIT, TO_INIT | IBV_QP_QKEY | IBV_QP_ACCESS_FLAGS);
}
