/* Holds one object of each kind on the last device, and many QPs, for `rdma resource` to list. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	static char memory[12345];
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);

	for (int i = 0; i < count; i++)
		assert(ibv_get_device_index(devices[i]) == i);
	struct ibv_context *context = ibv_open_device(devices[count - 1]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 100, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1 } });
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	assert(mr && srq && qp);

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	assert(!ibv_modify_qp(qp, &attr,
			      IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = 4321, .rq_psn = 77,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 3, .hop_limit = 1 } },
	};
	assert(!ibv_query_gid(context, 1, 3, &attr.ah_attr.grh.dgid));
	assert(!ibv_modify_qp(qp, &attr,
			      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));

	init.srq = NULL;
	init.qp_type = IBV_QPT_UD;
	for (int left = argc > 1 ? atoi(argv[1]) : 0; left; left--)
		assert(ibv_create_qp(pd, &init));
	printf("holding %d %u\n", getpid(), qp->qp_num);
	fflush(stdout);
	pause();
}
