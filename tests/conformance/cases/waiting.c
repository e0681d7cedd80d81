/* Two processes that poll, sleep on events or stay idle. */
#include "harness.h"

/* A sends first, and B answers each message. */
static void ping_pong(struct end *e, int socket, int rounds, void (*wait)(struct ibv_cq *, uint64_t))
{
	OK(try_receive(e, 0, SGE(e->mr, PAGE, 8), 1));
	meet(socket);
	for (int id = 0; id < rounds; id++) {
		OK(try_receive(e, id + 1, SGE(e->mr, PAGE, 8), 1));
		if (e == &B)
			wait(e->recv_cq, id);
		OK(try_post(e, request(IBV_WR_SEND, id, SGE(e->mr, 0, 8))));
		if (e == &A)
			wait(e->recv_cq, id);
		if (id > 0)
			completes(e->send_cq, id - 1, IBV_WC_SUCCESS);
	}
	completes(e->send_cq, rounds - 1, IBV_WC_SUCCESS);
	meet(socket);
}

static void answer_by_spinning(int socket)
{
	open_responder(socket);
	ping_pong(&B, socket, 200, spin_for_completion);
}

CASE(two_pollers_on_one_cpu)
{
	use_one_cpu();
	struct process peer = spawn(answer_by_spinning);

	open_requester(peer.socket);
	ping_pong(&A, peer.socket, 200, spin_for_completion);
	expect_exit(peer);
}

/* The usual loop, in which a lost wake-up shows as a hang. */
static void sleep_for_completion(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;
	void *cq_context;
	int count;

	do {
		OK(ibv_get_cq_event(cq->channel, &cq, &cq_context));
		ibv_ack_cq_events(cq, 1);
		OK(ibv_req_notify_cq(cq, 0));
	} while (!(count = ibv_poll_cq(cq, 1, &wc)));
	equal("ibv_poll_cq()", count, 1);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, id);
}

static void ping_pong_by_events(struct end *e, int socket)
{
	open_device();
	create_end(e, NULL, MADE(ibv_create_comp_channel(context)));
	connect_over(socket, e);
	OK(ibv_req_notify_cq(e->recv_cq, 0));
	ping_pong(e, socket, 10000, sleep_for_completion);
}

static void answer_by_events(int socket)
{
	ping_pong_by_events(&B, socket);
}

CASE(no_wake_up_is_lost)
{
	struct process peer = spawn(answer_by_events);

	ping_pong_by_events(&A, peer.socket);
	expect_exit(peer);
}

static int64_t cpu_time_us(void)
{
	struct timespec t;

	OK(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &t));
	return t.tv_sec * 1000000LL + t.tv_nsec / 1000;
}

/* The pause comes between two bursts of traffic, with a receive posted. */
static void pause_between_messages(struct end *e, int socket)
{
	ping_pong(e, socket, 100, spin_for_completion);
	usleep(500000);
	int64_t start = cpu_time_us();

	usleep(3000000);
	int64_t used = cpu_time_us() - start;

	if (used >= 30000)
		fail("expected under 1%% of a CPU while idle, got %.1f%%", used / 30000.0);
	meet(socket);
	OK(try_post(e, request(IBV_WR_SEND, 100, SGE(e->mr, 0, 8))));
	completes(e->recv_cq, 100, IBV_WC_SUCCESS);
	completes(e->send_cq, 100, IBV_WC_SUCCESS);
	meet(socket);
}

static void idle_responder(int socket)
{
	open_responder(socket);
	pause_between_messages(&B, socket);
}

CASE(idle_connection_uses_no_cpu)
{
	struct process peer = spawn(idle_responder);

	open_requester(peer.socket);
	pause_between_messages(&A, peer.socket);
	expect_exit(peer);
}
