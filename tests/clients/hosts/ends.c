/* Cases for devices that may be on two hosts. */
#include "ends.h"

/* ---- Every kind of packet, at a path MTU of 1024, with PSNs that wrap ---- */

enum { IMMEDIATE = 0x01020304, WORD = 8 * PAGE, WINDOW = 9 * PAGE };
static const uint64_t before = 0x0102030405060708, after = 0x1112131415161718;

static const struct flow {
	enum ibv_wr_opcode opcode;
	uint32_t length;
} flows[] = {
	{ IBV_WR_SEND, 61 },
	{ IBV_WR_SEND, 2500 },
	{ IBV_WR_SEND_WITH_IMM, 0 },
	{ IBV_WR_SEND_WITH_IMM, 1025 },
	{ IBV_WR_SEND_WITH_INV, 2 },
	{ IBV_WR_SEND_WITH_INV, 2048 },
	{ IBV_WR_RDMA_WRITE_WITH_IMM, 32 },
	{ IBV_WR_RDMA_WRITE_WITH_IMM, 1100 },
	{ IBV_WR_RDMA_WRITE, 8 },
	{ IBV_WR_RDMA_WRITE, 2051 },
	{ IBV_WR_RDMA_READ, 16 },
	{ IBV_WR_RDMA_READ, 2051 },
};

static int call_for_flows(bool is_requester)
{
	int line = call(is_requester);

	open_device();
	port.active_mtu = IBV_MTU_1024;
	config.psn = 0xfffffe;
	config.timeout = 21;
	(is_requester ? open_requester : open_responder)(line);
	return line;
}

static void reconnect(int line, struct end *e, enum ibv_qp_type type)
{
	config.type = type;
	(e == &A ? open_requester : open_responder)(line);
}

static uint32_t bind_window(void)
{
	struct ibv_mr *mr = reg(B.buf + WINDOW, PAGE, LOCAL | IBV_ACCESS_MW_BIND);
	struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { window, ibv_inc_rkey(window->rkey),
			     { mr, (uintptr_t)mr->addr, PAGE, IBV_ACCESS_REMOTE_WRITE } },
	};

	OK(try_post(&B, wr));
	completes(B.send_cq, 0, IBV_WC_SUCCESS);
	return wr.bind_mw.rkey;
}

static void request_flow(int line, struct flow flow, int id)
{
	bool is_read = flow.opcode == IBV_WR_RDMA_READ;
	struct ibv_send_wr wr = request(flow.opcode, id, SGE(A.mr, is_read ? WORD : id, flow.length));
	uint32_t window = hear(line);

	if (window)
		printf("WINDOW%d %08x\n", id, window);
	wr.num_sge = flow.length != 0;
	wr.imm_data = htonl(IMMEDIATE);
	if (flow.opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = window;
	if (id == 0)
		wr.send_flags |= IBV_SEND_SOLICITED;
	memset(A.buf + WORD, BLANK, PAGE);
	run(wr);
	if (is_read)
		expect_pattern(A.buf + WORD, 0, flow.length);
	meet(line);
}

static void respond_to_flow(int line, struct flow flow, int id)
{
	bool is_read = flow.opcode == IBV_WR_RDMA_READ;
	bool is_seen = !is_read && flow.opcode != IBV_WR_RDMA_WRITE;
	uint32_t window = flow.opcode == IBV_WR_SEND_WITH_INV ? bind_window() : 0;

	memset(B.buf, BLANK, PAGE);
	if (is_read)
		fill(B.buf, flow.length);
	if (is_seen)
		receive(id, PAGE);
	tell(line, window);
	meet(line);
	if (is_seen) {
		struct ibv_wc wc = received(id);

		EQUAL(wc.byte_len, flow.length);
		if (window)
			EQUAL(wc.invalidated_rkey, window);
		else if (flow.opcode != IBV_WR_SEND)
			EQUAL(ntohl(wc.imm_data), IMMEDIATE);
	}
	expect_pattern(B.buf, is_read ? 0 : id, flow.length);
	expect_blank(B.buf + flow.length, PAGE - flow.length);
}

static struct ibv_send_wr atomic(enum ibv_wr_opcode opcode, uint64_t operand, uint64_t swap)
{
	static struct ibv_sge result;
	struct ibv_send_wr wr = request(opcode, 0, &result);

	result = span(A.mr, WORD, 8);
	aim(&wr, A.peer.buffer + WORD, A.peer.rkey);
	wr.wr.atomic.compare_add = operand;
	wr.wr.atomic.swap = swap;
	return wr;
}

CASE(flows_requester)
{
	int line = call_for_flows(true);

	printf("RC_QP 0x%06x\nKEY 0x%08x\n", A.peer.qp_num, A.peer.rkey);
	printf("BUFFER 0x%016" PRIx64 "\nWORD 0x%016" PRIx64 "\n", A.peer.buffer, A.peer.buffer + WORD);
	for (size_t id = 0; id < COUNT(flows); id++)
		request_flow(line, flows[id], id);
	run(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, before, after));
	EQUAL(*word(A.buf + WORD), before);
	run(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0));
	EQUAL(*word(A.buf + WORD), after);

	post(request(IBV_WR_SEND, 20, SGE(A.mr, 0, 16)));
	expect_no_completion(A.send_cq);
	meet(line);
	sent(20);

	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 21, SGE(A.mr, 0, 8));

	aim(&wr, A.peer.buffer + BUFFER, A.peer.rkey);
	meet(line);
	run_failing(wr, IBV_WC_REM_ACCESS_ERR);
	meet(line);
	reconnect(line, &A, IBV_QPT_RC);
	meet(line);
	/* Soft-RoCE will not post a misaligned atomic, and has another NAK for a SEND that is too long. */
	wr = atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0);
	wr.wr.atomic.remote_addr++;
	run_failing(is_broadcom() ? wr : request(IBV_WR_SEND, 22, SGE(A.mr, 0, 8)), IBV_WC_REM_INV_REQ_ERR);
	meet(line);
	reconnect(line, &A, IBV_QPT_RC);
	meet(line);
	run_failing(request(IBV_WR_SEND, 22, SGE(A.mr, 0, 8)), IBV_WC_REM_OP_ERR);
	meet(line);

	reconnect(line, &A, IBV_QPT_UD);
	struct ibv_ah_attr path = {
		.is_global = 1,
		.port_num = PORT,
		.grh = { .dgid = A.peer.gid, .sgid_index = gid.gid_index, .hop_limit = 64 },
	};

	printf("UD_SOURCE 0x%08x\n", A.qp->qp_num);
	wr = request(IBV_WR_SEND, 23, SGE(A.mr, 0, 99));
	wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
	wr.imm_data = htonl(IMMEDIATE);
	meet(line);
	run(wr);
	wr.opcode = IBV_WR_SEND_WITH_IMM;
	run(wr);
	meet(line);
}

CASE(flows_responder)
{
	int line = call_for_flows(false);

	*word(B.buf + WORD) = before;
	for (size_t id = 0; id < COUNT(flows); id++)
		respond_to_flow(line, flows[id], id);
	meet(line);
	EQUAL(*word(B.buf + WORD), after + 5);
	receive(20, PAGE);
	EQUAL(received(20).byte_len, 16);

	meet(line);
	meet(line);
	reconnect(line, &B, IBV_QPT_RC);
	receive(22, 4);
	meet(line);
	meet(line);
	reconnect(line, &B, IBV_QPT_RC);
	receive_into(22, SGE(reg(B.buf, PAGE, 0), 0, PAGE), 1); /* which may not be written */
	meet(line);
	meet(line);

	reconnect(line, &B, IBV_QPT_UD);
	for (int id = 0; id < 2; id++)
		receive_into(id, SGE(B.mr, id * PAGE, PAGE), 1);
	meet(line);
	for (int id = 0; id < 2; id++) {
		struct ibv_wc wc = received(id);

		EQUAL(wc.byte_len, GRH + 99);
		EQUAL(wc.src_qp, B.peer.qp_num);
		EQUAL(wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0, id * IMMEDIATE);
		expect_pattern(B.buf + id * PAGE + GRH, 0, 99);
	}
	meet(line);
}

/* ---- $MEBIBYTES in all, by four kinds of request, with no two words alike ---- */

enum { PART = MIB, READ_PART = 3, PARTS = 4 };

static uint64_t numbered(int round, int part, size_t index)
{
	return ((uint64_t)(round * PARTS + part) * PART + index) * 0x9e3779b97f4a7c15;
}

static void number(struct end *e, int round, int part)
{
	for (size_t at = 0; at < PART; at += 8)
		*(uint64_t *)(e->buf + part * PART + at) = numbered(round, part, at);
}

static void expect_numbered(struct end *e, int round, int part)
{
	for (size_t at = 0; at < PART; at += 8)
		if (*(uint64_t *)(e->buf + part * PART + at) != numbered(round, part, at))
			fail("byte %zu of part %d is wrong in round %d", at, part, round);
}

static int rounds(void)
{
	return atoi(MADE(getenv("MEBIBYTES"))) / PARTS;
}

static int call_for_bulk(bool is_requester)
{
	int line = call(is_requester);

	config.buffer = PARTS * PART;
	config.timeout = atoi(MADE(getenv("TIMEOUT")));
	(is_requester ? open_requester : open_responder)(line);
	return line;
}

CASE(bulk_requester)
{
	static const enum ibv_wr_opcode opcodes[PARTS] = {
		IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ
	};
	int line = call_for_bulk(true);

	for (int round = 0; round < rounds(); round++) {
		for (int part = 0; part < READ_PART; part++)
			number(&A, round, part);
		meet(line);
		for (int part = 0; part < PARTS; part++) {
			struct ibv_send_wr wr = request(opcodes[part], part, SGE(A.mr, part * PART, PART));

			aim(&wr, A.peer.buffer + part * PART, A.peer.rkey);
			wr.imm_data = round;
			post(wr);
		}
		for (int part = 0; part < PARTS; part++)
			sent(part);
		meet(line);
		expect_numbered(&A, round, READ_PART);
	}
}

CASE(bulk_responder)
{
	int line = call_for_bulk(false);

	for (int round = 0; round < rounds(); round++) {
		number(&B, round, READ_PART);
		receive(0, PART);
		receive(2, 0);
		meet(line);
		meet(line);
		EQUAL(received(0).byte_len, PART);
		EQUAL(received(2).imm_data, round);
		for (int part = 0; part < READ_PART; part++)
			expect_numbered(&B, round, part);
	}
}

/* ---- A WRITE that works, and one more when the file "cut" says that it cannot ---- */

CASE(partition_requester)
{
	int line = call(true);

	config.timeout = 16;
	config.retry = 3;
	open_requester(line);
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)));
	puts("connected");
	fflush(stdout);
	while (access("cut", F_OK))
		usleep(5000);
	int64_t start = now_ms();

	run_failing(request(IBV_WR_RDMA_WRITE, 2, SGE(A.mr, 8, 8)), IBV_WC_RETRY_EXC_ERR);
	printf("milliseconds %" PRId64 "\n", now_ms() - start);
	meet(line);
}

CASE(partition_responder)
{
	int line = call(false);

	open_responder(line);
	meet(line);
	expect_pattern(B.buf, 0, 8);
	expect_state(&B, IBV_QPS_RTS);
}
