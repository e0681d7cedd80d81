/*
 * Thousands of QPs, busy in both directions, on sockets of Linux's default size. Both halves
 * do the same, with every kind of request, and share one core.
 */
#include "ends.h"

enum {
	QPS = 8000,
	BYTES = 5000,
	/* Where each end's buffer has its counter, and takes what arrives. It sends from the start. */
	COUNTER = 2 * PAGE,
	SCRATCH = 3 * PAGE,
	/* net.core.rmem_max, which Linux doubles. */
	RECEIVE_BUFFER = 208 * 1024,
	ROCE_PORT = 4791,
	/* The device keeps its own at high numbers. */
	MOST_DESCRIPTORS = 8192,
};

static const enum ibv_wr_opcode opcodes[] = {
	IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD
};

/* A test cannot lower the machine's limit, so this gives the device's sockets what it would. */
static void shrink_sockets(void)
{
	int found = 0;

	for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
		struct sockaddr_in at = { 0 };
		int size = RECEIVE_BUFFER;

		if (getsockname(fd, (struct sockaddr *)&at, &(socklen_t){ sizeof(at) }) ||
		    at.sin_family != AF_INET || ntohs(at.sin_port) != ROCE_PORT)
			continue;
		OK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size)));
		OK(getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){ sizeof(size) }));
		EQUAL(size, 2 * RECEIVE_BUFFER);
		found++;
	}
	EQUAL(found > 0, true);
}

static void post_one(struct end *e, enum ibv_wr_opcode opcode)
{
	bool fetches = opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
	struct ibv_sge sge = span(e->mr, fetches ? SCRATCH : 0, is_atomic(opcode) ? 8 : BYTES);
	struct ibv_send_wr wr = request(opcode, 0, &sge);

	aim(&wr, e->peer.buffer + (is_atomic(opcode) ? COUNTER : fetches ? 0 : SCRATCH), e->peer.rkey);
	if (is_atomic(opcode))
		wr.wr.atomic.compare_add = 1;
	OK(try_post(e, wr));
}

static void keep_all_busy(int line)
{
	static struct end ends[QPS];

	use_one_cpu();
	config.depth = 2;
	config.cq_depth = QPS;
	config.timeout = 14;
	config.retry = 7;
	open_device();
	create_end(&A, NULL, NULL);
	*word(A.buf + COUNTER) = 0;
	tell(line, (uintptr_t)A.buf);
	tell(line, A.mr->rkey);
	tell(line, gid.gid.global.interface_id);
	A.peer.gid = gid.gid;
	A.peer.buffer = hear(line);
	A.peer.rkey = hear(line);
	A.peer.gid.global.interface_id = hear(line);
	for (int i = 0; i < QPS; i++) {
		ends[i] = sibling(&A);
		tell(line, ends[i].qp->qp_num);
	}
	for (int i = 0; i < QPS; i++) {
		ends[i].peer.qp_num = hear(line);
		advance(&ends[i], IBV_QPS_RTS);
		OK(try_receive(&ends[i], 0, SGE(A.mr, SCRATCH, BYTES), 1));
	}
	shrink_sockets();
	meet(line);

	for (int i = 0; i < QPS; i++)
		post_one(&ends[i], opcodes[i % COUNT(opcodes)]);
	for (int i = 0; i < QPS; i++)
		completes(A.send_cq, 0, IBV_WC_SUCCESS);
	meet(line);
	for (size_t i = 0; i < QPS / COUNT(opcodes); i++)
		EQUAL(completes(A.recv_cq, 0, IBV_WC_SUCCESS).byte_len, BYTES);
	EQUAL(*word(A.buf + COUNTER), QPS / COUNT(opcodes));
}

CASE(many_qps_requester)
{
	keep_all_busy(call(true));
}

CASE(many_qps_responder)
{
	keep_all_busy(call(false));
}
