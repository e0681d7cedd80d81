/* Programs that work here by luck, each with one mistake for --check to find. */
#include "../../conformance/harness.h"

static struct ibv_mr *fresh_region(void)
{
	return reg(blank_pages(PAGE), PAGE, LOCAL);
}

/* Posts a SEND, which stays outstanding for as long as its peer has not been connected. */
static struct ibv_mr *send_to_a_late_peer(void)
{
	config.timeout = 16;
	create_pair();
	A.peer.gid = B.peer.gid = gid.gid;
	A.peer.qp_num = B.qp->qp_num;
	B.peer.qp_num = A.qp->qp_num;
	advance(&A, IBV_QPS_RTS);
	struct ibv_mr *mr = fresh_region();

	post(request(IBV_WR_SEND, 1, SGE(mr, 0, 100)));
	return mr;
}

CASE(changes_a_send_buffer)
{
	struct ibv_mr *mr = send_to_a_late_peer();

	((char *)mr->addr)[99]++;
	advance(&B, IBV_QPS_RTS);
	receive(2, 100);
	sent(1);
}

CASE(deregisters_under_a_send)
{
	OK(ibv_dereg_mr(send_to_a_late_peer()));
}

CASE(unmaps_under_a_send)
{
	struct ibv_mr *mr = send_to_a_late_peer();

	OK(mprotect(mr->addr, PAGE, PROT_NONE));
	advance(&B, IBV_QPS_RTS);
	any_completion(A.send_cq, 1);
}

CASE(unmaps_under_a_receive)
{
	rc_pair();
	struct ibv_mr *mr = fresh_region();

	receive_into(2, SGE(mr, 0, 100), 1);
	OK(mprotect(mr->addr, PAGE, PROT_NONE));
	post(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 100)));
	any_completion(B.recv_cq, 2);
}

static void take_an_event(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	channel_pair();
	for (int i = 0; i < 3; i++) {
		OK(ibv_req_notify_cq(B.recv_cq, 0));
		exchange(i, 0);
		OK(ibv_get_cq_event(config.channel, &cq, &cq_context));
	}
	ibv_ack_cq_events(cq, 2);
}

CASE(leaves_an_event_unacknowledged)
{
	take_an_event();
}

static void *acknowledge_late(void *cq)
{
	sleep(2);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

CASE(waits_for_an_acknowledgement)
{
	take_an_event();
	OK(ibv_destroy_qp(B.qp));
	start_thread(acknowledge_late, B.recv_cq);
	OK(ibv_destroy_cq(B.recv_cq));
}

CASE(closes_with_a_cq_left)
{
	open_device();
	MADE(ibv_create_cq(context, 1, NULL, NULL, 0));
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
}

static bool is_tidy;

/* It runs after every exit handler, as a library's clean-up does. */
__attribute__((destructor)) static void clean_up(void)
{
	if (is_tidy)
		OK(ibv_dealloc_pd(pd));
}

CASE(cleans_up_in_a_destructor)
{
	open_device();
	is_tidy = true;
}

CASE(is_killed_after_a_mistake)
{
	OK(ibv_dereg_mr(send_to_a_late_peer()));
	raise(SIGKILL);
}
