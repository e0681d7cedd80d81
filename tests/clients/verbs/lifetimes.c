/* Events that hold up destruction, cancelled waits, forks and closing. */
#include "harness.h"

#include <fcntl.h>

static atomic_bool destroyed;

static void *destroy_cq(void *cq)
{
	OK(ibv_destroy_cq(cq));
	destroyed = true;
	return NULL;
}

static void *destroy_qp(void *qp)
{
	OK(ibv_destroy_qp(qp));
	destroyed = true;
	return NULL;
}

static void notify(uint64_t id)
{
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	exchange(id, 0);
}

CASE(destroying_a_cq_waits_for_the_events_that_were_read)
{
	struct ibv_cq *cq;
	void *cq_context;

	channel_pair();
	for (int id = 0; id < 3; id++)
		notify(id);
	for (int read = 0; read < 2; read++) {
		OK(ibv_get_cq_event(config.channel, &cq, &cq_context));
		EQUAL(cq == B.recv_cq, true);
		EQUAL(readable(config.channel->fd, 0), true);
	}
	OK(ibv_destroy_qp(B.qp));
	pthread_t destroyer = start_thread(destroy_cq, cq);

	ibv_ack_cq_events(cq, 1);
	usleep(QUIET_MS * 1000);
	EQUAL(destroyed, false);
	ibv_ack_cq_events(cq, 1);
	OK(pthread_join(destroyer, NULL));
	/* The third went with its CQ. */
	EQUAL(readable(config.channel->fd, 0), false);
	OK(fcntl(config.channel->fd, F_SETFL, O_NONBLOCK));
	EQUAL(ibv_get_cq_event(config.channel, &cq, &cq_context), -1);
	EQUAL(errno, EAGAIN);
	OK(ibv_destroy_comp_channel(config.channel));
}

CASE(destroying_a_qp_waits_for_its_event)
{
	struct ibv_async_event event;

	srq_pair();
	OK(modify(&B, IBV_QPS_ERR, IBV_QP_STATE));
	OK(ibv_get_async_event(context, &event));
	EQUAL(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
	pthread_t destroyer = start_thread(destroy_qp, event.element.qp);

	usleep(QUIET_MS * 1000);
	EQUAL(destroyed, false);
	ibv_ack_async_event(&event);
	OK(pthread_join(destroyer, NULL));
}

static void *await_completion_event(void *unused)
{
	struct ibv_cq *cq;

	ibv_get_cq_event(config.channel, &cq, &unused);
	return NULL;
}

static void *await_async_event(void *unused)
{
	ibv_get_async_event(context, &(struct ibv_async_event){ 0 });
	return unused;
}

CASE(waiting_threads_can_be_cancelled)
{
	channel_pair();
	pthread_t waiters[] = { start_thread(await_completion_event, NULL), start_thread(await_async_event, NULL) };

	usleep(QUIET_MS * 1000);
	for (size_t i = 0; i < COUNT(waiters); i++) {
		void *result;

		OK(pthread_cancel(waiters[i]));
		OK(pthread_join(waiters[i], &result));
		EQUAL(result == PTHREAD_CANCELED, true);
	}
	notify(1);
	expect_notification();
}

static void *post_with_a_cancellation_pending(void *unused)
{
	OK(pthread_cancel(pthread_self()));
	OK(ibv_req_notify_cq(A.send_cq, 0));
	OK(try_post(&A, request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8))));
	OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, &unused, sizeof unused, LOCAL))));
	return NULL;
}

CASE(only_waits_are_cancellation_points)
{
	void *result;

	channel_pair();
	OK(pthread_join(start_thread(post_with_a_cancellation_pending, NULL), &result));
	EQUAL(result == NULL, true);
}

static void *exchange_until_destroyed(void *unused)
{
	for (uint64_t id = 0; !destroyed; id++)
		exchange(id, 0);
	return unused;
}

static void use_inherited_objects(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	EQUAL(try_post(&A, request(IBV_WR_SEND, 1, SGE(A.mr, 0, 8))), EACCES);
	EQUAL(try_receive(&B, 1, SGE(B.mr, 0, 8), 1), EACCES);
	EQUAL(ibv_poll_cq(A.send_cq, 1, &(struct ibv_wc){ 0 }), -EACCES);
	EQUAL(ibv_req_notify_cq(B.recv_cq, 0), EACCES);
	EQUAL(ibv_get_cq_event(config.channel, &cq, &cq_context), -1);
	EQUAL(modify(&A, IBV_QPS_ERR, IBV_QP_STATE), EACCES);
	MADE(ibv_alloc_pd(context));
	MADE(ibv_create_cq(context, 1, NULL, NULL, 0));
	EQUAL(ibv_rereg_mr(A.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) ? errno : 0, EACCES);
	EQUAL(ibv_destroy_qp(A.qp), EACCES);
	EQUAL(ibv_destroy_cq(A.send_cq), EACCES);
	EQUAL(ibv_dereg_mr(A.mr), EACCES);
	OK(ibv_close_device(context));
}

/* At the first fork this thread has the bias of each lock. At the rest, another is often inside one. */
CASE(inherited_objects_fail_and_disturb_nothing)
{
	pthread_t worker;

	channel_pair();
	for (int id = 0; id < 600; id++)
		exchange(id, 0);
	for (int round = 0; round < 50; round++) {
		if (round == 1)
			worker = start_thread(exchange_until_destroyed, NULL);
		struct process child = { .pid = fork(), .socket = -1 };

		if (child.pid == 0) {
			use_inherited_objects();
			_exit(0);
		}
		expect_exit(child);
	}
	destroyed = true;
	OK(pthread_join(worker, NULL));
}

static void close_and_linger(int socket)
{
	open_responder(socket);
	OK(ibv_close_device(context));
	meet(socket);
	meet(socket);
}

CASE(closing_a_context_destroys_its_qps)
{
	config.timeout = 10;
	struct process peer = spawn(close_and_linger);

	open_requester(peer.socket);
	meet(peer.socket);
	run_failing(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)), IBV_WC_RETRY_EXC_ERR);
	meet(peer.socket);
	expect_exit(peer);
}
