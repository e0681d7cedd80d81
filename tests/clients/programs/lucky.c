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

	OK(munmap(mr->addr, PAGE));
	advance(&B, IBV_QPS_RTS);
	receive(2, 100);
	sent(1);
}

CASE(unmaps_under_a_receive)
{
	rc_pair();
	struct ibv_mr *mr = fresh_region();

	receive_into(2, SGE(mr, 0, 100), 1);
	OK(munmap(mr->addr, PAGE));
	post(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 100)));
	received(2);
}

/* What a registration cache has after it has missed an unmapping. */
static struct ibv_mr *stale_region(void)
{
	struct ibv_mr *mr = reg(blank_pages(2 * PAGE), 2 * PAGE, LOCAL | REMOTE);

	OK(munmap((char *)mr->addr + PAGE, PAGE));
	return mr;
}

CASE(sends_from_a_stale_region)
{
	rc_pair();
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(stale_region(), PAGE - 50, 100)));
}

CASE(receives_in_a_stale_region)
{
	rc_pair();
	receive_into(2, SGE(stale_region(), PAGE, 100), 1);
}

CASE(lets_a_peer_write_to_a_stale_region)
{
	rc_pair();
	struct ibv_mr *mr = stale_region();
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 100));

	aim(&wr, (uintptr_t)mr->addr + PAGE, mr->rkey);
	run(wr);
}

/* Neither is a mistake. */
CASE(uses_what_is_left_and_what_is_protected)
{
	rc_pair();
	struct ibv_mr *mr = stale_region();

	OK(mprotect(mr->addr, PAGE, PROT_NONE));
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(mr, 0, PAGE)));
	run(request(IBV_WR_RDMA_READ, 2, SGE(mr, 0, PAGE)));
}

static void *post_from_the_heap(void)
{
	rc_pair();
	char *block = MADE(malloc(1000));

	receive_into(2, SGE(reg(block + 500, 100, LOCAL), 0, 100), 1);
	return block;
}

/* The block may have a new owner, so the message is empty. */
static void send_a_message(void)
{
	post(request(IBV_WR_SEND, 1, NULL));
	received(2);
}

CASE(frees_a_posted_receive)
{
	free(post_from_the_heap());
	send_a_message();
}

CASE(reallocates_a_posted_receive)
{
	MADE(realloc(post_from_the_heap(), 100));
	send_a_message();
}

CASE(frees_a_receive_before_its_queue)
{
	free(post_from_the_heap());
	OK(ibv_destroy_qp(B.qp));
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
