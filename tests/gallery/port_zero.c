/*
 * Ports are counted from 0.
 *
 * Says: query_port failed with EINVAL: the device has only port 1
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	struct ibv_port_attr port;

	must(!ibv_query_port(e.context, 0, &port));
}
