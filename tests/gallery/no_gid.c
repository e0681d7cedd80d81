/*
 * The peer is addressed by LID, as on InfiniBand.
 *
 * Says: modify_qp on QP {qp} failed with EINVAL: the address has no GID (is_global is 0), and
 * RoCE needs one. Set is_global, and put the peer's GID in grh.dgid: for the pingpongs, pass -g
 * 3
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	e.attr.ah_attr = (struct ibv_ah_attr){ .dlid = 1, .port_num = 1 };
	to_rts(&e);
}
