/*
 * A QP is asked for more requests than the device's limit.
 *
 * Says: create_qp failed with EINVAL: max_send_wr is 1000000, and the limit is {limit}.
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	struct ibv_device_attr device;

	must(!ibv_query_device(e.context, &device));
	printf("limit=%d\n", device.max_qp_wr);
	e.init.cap.max_send_wr = 1000000;
	must(ibv_create_qp(e.pd, &e.init));
}
