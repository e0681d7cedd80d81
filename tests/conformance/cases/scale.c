/* Several threads, and many QPs, sending to another process. */
#include "harness.h"

enum { SENDERS = 4, MESSAGES_EACH = 2000 };

static struct sender {
	struct end end;
	atomic_int completed;
} senders[SENDERS];

/* Whichever thread polls a completion credits it to the thread that posted it. */
static void *send_numbered_messages(void *argument)
{
	struct sender *self = argument;

	for (int posted = 0; self->completed < MESSAGES_EACH;) {
		struct ibv_wc wc;

		if (posted < MESSAGES_EACH && posted - self->completed < 4) {
			struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, self - senders, SGE(A.mr, posted, 64));

			wr.imm_data = htonl(posted++ * SENDERS + wr.wr_id);
			OK(try_post(&self->end, wr));
		}
		int count = ibv_poll_cq(self->end.send_cq, 1, &wc);

		if (count) {
			equal("ibv_poll_cq()", count, 1);
			EQUAL(wc.status, IBV_WC_SUCCESS);
			EQUAL(wc.wr_id < SENDERS, true);
			senders[wc.wr_id].completed++;
		} else {
			sched_yield();
		}
	}
	return NULL;
}

/* A receive's id is its slot in the buffer, and each QP has 64 slots. */
static void check_numbered_messages(int socket)
{
	struct end ends[SENDERS];
	uint32_t next[SENDERS] = { 0 }, qps = hear(socket);

	open_responder(socket);
	for (uint32_t slot = 0; slot < 64 * qps; slot++) {
		if (slot % 64 == 0) {
			ends[slot / 64] = sibling(&B);
			connect_over(socket, &ends[slot / 64]);
		}
		OK(try_receive(&ends[slot / 64], slot, SGE(B.mr, 64 * slot, 64), 1));
	}
	meet(socket);
	for (int i = 0; i < SENDERS * MESSAGES_EACH; i++) {
		struct ibv_wc wc;

		if (!next_completion(B.recv_cq, &wc, WAIT_MS))
			fail("expected %d messages, got %d", SENDERS * MESSAGES_EACH, i);
		uint32_t thread = ntohl(wc.imm_data) % SENDERS, number = ntohl(wc.imm_data) / SENDERS;

		EQUAL(wc.status, IBV_WC_SUCCESS);
		EQUAL(wc.wr_id / 64, thread % qps);
		EQUAL(number, next[thread]++);
		expect_pattern(B.buf + 64 * wc.wr_id, number, 64);
		OK(try_receive(&ends[wc.wr_id / 64], wc.wr_id, SGE(B.mr, 64 * wc.wr_id, 64), 1));
	}
	expect_no_completion(B.recv_cq);
	meet(socket);
}

static void send_from_threads(int qps, bool share_the_cq)
{
	pthread_t threads[SENDERS];

	config.depth = 64;
	struct process peer = spawn(check_numbered_messages);

	tell(peer.socket, qps);
	open_requester(peer.socket);
	for (int i = 0; i < qps; i++) {
		if (!share_the_cq)
			A.send_cq = MADE(ibv_create_cq(context, config.depth, NULL, NULL, 0));
		senders[i].end = sibling(&A);
		connect_over(peer.socket, &senders[i].end);
	}
	for (int i = qps; i < SENDERS; i++)
		senders[i].end = senders[i % qps].end;
	meet(peer.socket);
	for (int i = 0; i < SENDERS; i++)
		threads[i] = start_thread(send_numbered_messages, &senders[i]);
	for (int i = 0; i < SENDERS; i++)
		OK(pthread_join(threads[i], NULL));
	for (int i = 0; i < SENDERS; i++)
		EQUAL(senders[i].completed, MESSAGES_EACH);
	expect_no_completion(A.send_cq);
	meet(peer.socket);
	expect_exit(peer);
}

CASE(four_threads_share_a_qp)
{
	send_from_threads(1, true);
}

CASE(four_threads_with_their_own_queues)
{
	send_from_threads(SENDERS, false);
}

static struct end *connect_1000_qps(int socket, struct end *model)
{
	struct end *ends = MADE(calloc(1000, sizeof(*ends)));

	for (int i = 0; i < 1000; i++) {
		ends[i] = sibling(model);
		connect_over(socket, &ends[i]);
	}
	return ends;
}

static void receive_on_1000_qps(int socket)
{
	open_responder(socket);
	struct end *ends = connect_1000_qps(socket, &B);

	for (int i = 0; i < 1000; i++)
		OK(try_receive(&ends[i], i, SGE(B.mr, 64 * i, 64), 1));
	meet(socket);
	for (int i = 0; i < 1000; i++) {
		EQUAL(received(i).qp_num, ends[i].qp->qp_num);
		expect_pattern(B.buf + 64 * i, i, 64);
	}
	meet(socket);
	free(ends);
}

CASE(thousand_qps_with_256_descriptors)
{
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }));
	struct process peer = spawn(receive_on_1000_qps);

	open_requester(peer.socket);
	struct end *ends = connect_1000_qps(peer.socket, &A);

	meet(peer.socket);
	for (int i = 0; i < 1000; i++) {
		OK(try_post(&ends[i], request(IBV_WR_SEND, i, SGE(A.mr, i, 64))));
		sent(i);
	}
	meet(peer.socket);
	expect_exit(peer);
	free(ends);
}
