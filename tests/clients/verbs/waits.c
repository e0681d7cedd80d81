/* A blocking ibv_get_cq_event runs the device for a while before it sleeps. That must not show. */
#include "harness.h"

/* Each end changes between that call and poll(2) every few messages, the two out of step. */
static void ping_pong(struct end *e, int socket, int rounds_per_way)
{
	struct ibv_cq *cq;
	void *cq_context;

	open_device();
	create_end(e, NULL, MADE(ibv_create_comp_channel(context)));
	connect_over(socket, e);
	OK(ibv_req_notify_cq(e->recv_cq, 0));
	OK(try_receive(e, 0, SGE(e->mr, PAGE, 8), 1));
	meet(socket);
	for (int id = 0; id < 1000; id++) {
		struct ibv_send_wr send = request(IBV_WR_SEND, id, SGE(e->mr, 0, 8));
		struct ibv_wc wc;

		OK(try_receive(e, id + 1, SGE(e->mr, PAGE, 8), 1));
		if (e == &A)
			OK(try_post(e, send));
		do {
			if (id / rounds_per_way % 2)
				EQUAL(readable(e->recv_cq->channel->fd, WAIT_MS), true);
			OK(ibv_get_cq_event(e->recv_cq->channel, &cq, &cq_context));
			ibv_ack_cq_events(cq, 1);
			OK(ibv_req_notify_cq(cq, 0));
		} while (!ibv_poll_cq(cq, 1, &wc));
		EQUAL(wc.wr_id, id);
		if (e == &B)
			OK(try_post(e, send));
		if (id > 0)
			completes(e->send_cq, id - 1, IBV_WC_SUCCESS);
	}
	completes(e->send_cq, 999, IBV_WC_SUCCESS);
	meet(socket);
}

static void answer(int socket)
{
	ping_pong(&B, socket, 7);
}

CASE(a_program_may_change_how_it_waits)
{
	struct process peer = spawn(answer);

	ping_pong(&A, peer.socket, 5);
	expect_exit(peer);
}

static atomic_int is_waiting, repeats;
static pthread_t waiter;

static void on_signal(int number) {}

/* On one CPU, this runs as soon as the waiter gives way. */
static void prepare_to_signal(int flags)
{
	struct sigaction action = { .sa_handler = on_signal, .sa_flags = flags };

	use_one_cpu();
	OK(sigaction(SIGUSR1, &action, NULL));
	waiter = pthread_self();
	channel_pair();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
}

static void signal_the_waiter(void)
{
	while (!is_waiting)
		sched_yield();
	OK(pthread_kill(waiter, SIGUSR1));
}

static void *interrupt(void *unused)
{
	signal_the_waiter();
	for (int64_t since = now_ms(); is_waiting; usleep(1000))
		if (now_ms() - since > 500) {
			since = now_ms(), repeats++;
			OK(pthread_kill(waiter, SIGUSR1));
		}
	return NULL;
}

static int wait_beside(void *(*other)(void *), struct ibv_comp_channel *channel)
{
	pthread_t thread = start_thread(other, NULL);
	struct ibv_cq *cq;
	void *cq_context;

	is_waiting = 1;
	int error = ibv_get_cq_event(channel, &cq, &cq_context) ? errno : 0;

	is_waiting = 0;
	OK(pthread_join(thread, NULL));
	return error;
}

CASE(a_signal_ends_a_wait_that_has_just_begun)
{
	prepare_to_signal(0);
	for (int trial = 0; trial < 12; trial++) {
		struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));

		create_end(&B, NULL, channel);
		OK(ibv_req_notify_cq(B.recv_cq, 0));
		EQUAL(wait_beside(interrupt, channel), EINTR);
	}
	/* A waiter that is preempted just outside the call misses its signal on any device. */
	if (repeats > 3)
		fail("%d of 12 signals went unnoticed", repeats);
}

static void *signal_then_send(void *unused)
{
	signal_the_waiter();
	usleep(100000);
	exchange(1, 0);
	return NULL;
}

CASE(a_signal_that_restarts_calls_does_not)
{
	prepare_to_signal(SA_RESTART);
	OK(wait_beside(signal_then_send, B.recv_cq->channel));
}
