/* A list of receives that is refused part of the way along. */
#include "harness.h"

CASE(the_receives_before_a_bad_one_are_posted)
{
	rc_pair();
	struct ibv_sge *list = MADE(calloc(B.cap.max_recv_sge + 1, sizeof(*list)));
	struct ibv_recv_wr wr[2] = {
		{ .wr_id = 1, .sg_list = SGE(B.mr, 0, 8), .num_sge = 1, .next = &wr[1] },
		{ .wr_id = 2, .sg_list = list, .num_sge = B.cap.max_recv_sge + 1 },
	};
	struct ibv_recv_wr *bad = NULL;

	refused("one SGE too many", ibv_post_recv(B.qp, wr, &bad));
	EQUAL(bad == &wr[1], true);
	run(request(IBV_WR_SEND, 3, SGE(A.mr, 0, 8)));
	EQUAL(received(1).byte_len, 8);
	free(list);
}
