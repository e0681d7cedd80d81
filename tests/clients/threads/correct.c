/*
 * Correct uses of every kind of call, for running under valgrind, under ThreadSanitizer and on
 * small stacks. As real programs do, they leave unset whatever a call does not read.
 *
 * STACK=thread runs each on a thread with 16 KiB, and STACK=coroutine on a coroutine with as much.
 */
#include "harness.h"

#include <rdma/rdma_cma.h>
#include <ucontext.h>

enum { SMALL_STACK = 16 * 1024, LONG = 40000, ROUNDS = 20, CM_PORT = 7471 };

static void *call(void *body)
{
	((void (*)(void))body)();
	return NULL;
}

static pthread_t start(void (*body)(void))
{
	pthread_attr_t attr;
	pthread_t thread;

	OK(pthread_attr_init(&attr));
	if (getenv("STACK"))
		OK(pthread_attr_setstacksize(&attr, MAX(SMALL_STACK, PTHREAD_STACK_MIN)));
	OK(pthread_create(&thread, &attr, call, body));
	OK(pthread_attr_destroy(&attr));
	return thread;
}

static void run_on_chosen_stack(void (*body)(void))
{
	const char *kind = getenv("STACK");
	ucontext_t here, there;

	if (!kind)
		return body();
	if (!strcmp(kind, "thread"))
		return OK(pthread_join(start(body), NULL));
	uint8_t *memory = blank_pages(MIB + SMALL_STACK);

	OK(mprotect(memory, MIB, PROT_NONE));
	OK(getcontext(&there));
	there.uc_stack = (stack_t){ .ss_sp = memory + MIB, .ss_size = SMALL_STACK };
	there.uc_link = &here;
	makecontext(&there, body, 0);
	OK(swapcontext(&here, &there));
}

#define USE(name)                                                                                  \
	static void use_##name(void);                                                              \
	CASE(name)                                                                                 \
	{                                                                                          \
		config.wait_ms = 60000;                                                            \
		run_on_chosen_stack(use_##name);                                                   \
	}                                                                                          \
	static void use_##name(void)

/* Gives an end memory from the heap, which nothing has written. */
static void use_heap(struct end *e)
{
	OK(ibv_dereg_mr(e->mr));
	e->buf = MADE(malloc(config.buffer));
	e->mr = reg(e->buf, config.buffer, LOCAL | REMOTE);
}

static void destroy_end(struct end *e)
{
	OK(ibv_destroy_qp(e->qp));
	OK(ibv_destroy_cq(e->send_cq));
	OK(ibv_destroy_cq(e->recv_cq));
	OK(ibv_dereg_mr(e->mr));
}

static void post_sparsely(enum ibv_wr_opcode opcode, size_t offset, uint32_t length, int flags)
{
	struct ibv_send_wr *wr = MADE(malloc(sizeof(*wr))), *bad;
	struct ibv_sge sge = span(A.mr, offset, length);

	wr->wr_id = opcode, wr->next = NULL, wr->sg_list = &sge, wr->num_sge = 1;
	wr->opcode = opcode, wr->send_flags = IBV_SEND_SIGNALED | flags;
	if (opcode != IBV_WR_SEND)
		aim(wr, A.peer.buffer + offset, A.peer.rkey);
	if (is_atomic(opcode))
		wr->wr.atomic.compare_add = 5;
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		wr->wr.atomic.swap = 6;
	OK(ibv_post_send(A.qp, wr, &bad));
	free(wr);
	sent(opcode);
}

static const uint32_t lengths[] = { 3, 8, 32, 200, LONG };

static void post_receives(void)
{
	for (size_t i = 0; i < 2 * COUNT(lengths); i++)
		OK(try_receive(&B, i, SGE(B.mr, (i % 2 ? 1 : 2) * LONG, LONG), 1));
}

/* Each length goes once as padding that was never written, and once as data. */
static void make_requests(void)
{
	fill(A.buf, LONG);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		uint32_t length = lengths[i];
		int flags = length <= A.cap.max_inline_data ? IBV_SEND_INLINE : 0;

		post_sparsely(IBV_WR_SEND, 3 * LONG, length, flags);
		post_sparsely(IBV_WR_SEND, 0, length, flags);
		post_sparsely(IBV_WR_RDMA_WRITE, 3 * LONG, length, flags);
		post_sparsely(IBV_WR_RDMA_READ, 4 * LONG, length, 0);
		post_sparsely(IBV_WR_RDMA_WRITE, 0, length, flags);
		memset(A.buf, 0, length);
		post_sparsely(IBV_WR_RDMA_READ, 0, length, 0);
		expect_pattern(A.buf, 0, length);
	}
	*word(A.buf) = 0;
	post_sparsely(IBV_WR_RDMA_WRITE, 0, 8, 0);
	post_sparsely(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8, 0);
	EQUAL(*word(A.buf), 0);
	post_sparsely(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 8, 0);
	EQUAL(*word(A.buf), 5);
}

static void check_what_arrived(void)
{
	for (size_t i = 0; i < 2 * COUNT(lengths); i++)
		EQUAL(received(i).byte_len, lengths[i / 2]);
	expect_pattern(B.buf + LONG, 0, LONG);
	expect_pattern(B.buf + 8, 8, LONG - 8);
	EQUAL(*word(B.buf), 6);
}

static void open_end(struct end *e)
{
	config.inline_bytes = 64;
	open_device();
	create_end(e, NULL, NULL);
	use_heap(e);
}

USE(every_request_in_one_process)
{
	open_end(&A);
	open_end(&B);
	connect_pair();
	post_receives();
	make_requests();
	check_what_arrived();
	destroy_end(&A);
	destroy_end(&B);
	free(A.buf);
	free(B.buf);
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
}

/* The peer inherits it, and must not lose it. */
struct ibv_pd *first_pd;

static void respond(int socket)
{
	open_end(&B);
	connect_over(socket, &B);
	post_receives();
	meet(socket);
	meet(socket);
	check_what_arrived();
}

/* These leave everything open, and the fork comes while a device is. */
USE(every_request_between_processes)
{
	open_device();
	first_pd = pd;
	struct process peer = spawn(respond);

	open_end(&A);
	connect_over(peer.socket, &A);
	meet(peer.socket);
	make_requests();
	meet(peer.socket);
	expect_exit(peer);
}

USE(datagrams_and_shared_receives)
{
	struct ibv_srq_attr limit;

	open_device();
	config.srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1 } }));
	ud_pair();
	use_heap(&A);
	use_heap(&B);
	fill(A.buf, 100);
	receive(1, PAGE);
	limit.srq_limit = 1;
	OK(ibv_modify_srq(config.srq, &limit, IBV_SRQ_LIMIT));
	run(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 200)));
	struct ibv_wc wc = received(1);

	expect_pattern(B.buf + GRH, 0, 100);
	expect_event(IBV_EVENT_SRQ_LIMIT_REACHED);
	OK(ibv_destroy_ah(MADE(ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)B.buf, PORT))));
	OK(ibv_query_srq(config.srq, &limit));
	destroy_end(&B);
	OK(ibv_destroy_srq(config.srq));
}

USE(queries_and_changes)
{
	struct ibv_qp_attr *attr = MADE(malloc(sizeof(*attr)));
	struct ibv_gid_entry table[8];
	struct ibv_device_attr_ex extended;
	__be16 pkey;

	rc_pair();
	OK(ibv_query_device_ex(context, NULL, &extended));
	OK(ibv_query_pkey(context, PORT, 0, &pkey));
	EQUAL(ibv_query_gid_table(context, table, COUNT(table), 0) > 0, true);
	EQUAL(query(&A, IBV_QP_STATE).qp_state, IBV_QPS_RTS);
	OK(ibv_resize_cq(A.send_cq, 2 * config.cq_depth));
	OK(ibv_rereg_mr(A.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, LOCAL));
	OK(ibv_dealloc_mw(MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1))));
	exchange(1, 0);
	attr->qp_state = IBV_QPS_ERR;
	OK(ibv_modify_qp(A.qp, attr, IBV_QP_STATE));
	free(attr);
}

/* Each is explained, which takes more stack than success. */
USE(failures)
{
	rc_pair();
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	EQUAL(modify(&A, IBV_QPS_RTR, RTR_MASK), EINVAL);
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, PAGE));

	wr.send_flags |= IBV_SEND_INLINE;
	refused("too much inline data", try_post(&A, wr));
	receive(2, 8);
	wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8));
	wr.wr.rdma.rkey++;
	run_failing(wr, IBV_WC_REM_ACCESS_ERR);
	completes(B.recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

/* One thread fills a note and posts, and another learns of it only from the completion. */
static int notes[ROUNDS];

static void take_notes_by_events(void)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *end;

	for (int round = 0; round < ROUNDS;) {
		OK(ibv_get_cq_event(config.channel, &cq, &end));
		OK(ibv_req_notify_cq(cq, 0));
		for (; ibv_poll_cq(cq, 1, &wc) == 1; round++) {
			EQUAL(notes[wc.wr_id], round + 1);
			expect_pattern(((struct end *)end)->buf + round * PAGE, 0, PAGE);
		}
		ibv_ack_cq_events(cq, 1);
	}
}

USE(events_on_another_thread)
{
	config.depth = ROUNDS;
	channel_pair();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	pthread_t thread = start(take_notes_by_events);

	for (int round = 0; round < ROUNDS; round++) {
		notes[round] = round + 1;
		receive_into(round, SGE(B.mr, round * PAGE, PAGE), 1);
		run(request(IBV_WR_SEND, round, SGE(A.mr, 0, PAGE)));
		usleep(1000);
	}
	OK(pthread_join(thread, NULL));
	destroy_end(&B);
	OK(ibv_destroy_comp_channel(config.channel));
}

static struct ibv_cq_ex *extended_cq;
static int completions;

static void post_and_poll_batches(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(A.qp);

	for (int round = 0; round < ROUNDS; round++) {
		ibv_wr_start(qp);
		qp->wr_id = round, qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, A.peer.rkey, A.peer.buffer);
		ibv_wr_set_inline_data(qp, A.buf, 40);
		OK(ibv_wr_complete(qp));
		while (ibv_start_poll(extended_cq, &(struct ibv_poll_cq_attr){}))
			usleep(50);
		EQUAL(extended_cq->status, IBV_WC_SUCCESS);
		EQUAL(ibv_wc_read_opcode(extended_cq), IBV_WC_RDMA_WRITE);
		completions++;
		ibv_end_poll(extended_cq);
	}
}

USE(two_threads_share_extended_queues)
{
	create_pair();
	extended_cq = MADE(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 16 }));
	struct ibv_qp_init_attr_ex init = {
		.send_cq = ibv_cq_ex_to_cq(extended_cq),
		.recv_cq = A.recv_cq,
		.cap = { 4, 4, 1, 1, 64 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};

	OK(ibv_destroy_qp(A.qp));
	A.qp = MADE(ibv_create_qp_ex(context, &init));
	connect_pair();
	pthread_t thread = start(post_and_poll_batches);

	post_and_poll_batches();
	OK(pthread_join(thread, NULL));
	EQUAL(completions, 2 * ROUNDS);
}

static struct rdma_cm_id *await_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	OK(rdma_get_cm_event(channel, &event));
	EQUAL(event->event, type);
	struct rdma_cm_id *id = event->id;

	if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
		OK(memcmp(event->param.conn.private_data, "hello", 5));
	OK(rdma_ack_cm_event(event));
	return id;
}

static struct sockaddr_in service_address(void)
{
	return (struct sockaddr_in){ AF_INET, htons(CM_PORT), { htonl(INADDR_LOOPBACK) } };
}

static struct end add_queues(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .cap = { 4, 4, 1, 1 }, .qp_type = IBV_QPT_RC };

	OK(rdma_create_qp(id, NULL, &init));
	uint8_t *memory = MADE(malloc(PAGE));

	return (struct end){ .qp = id->qp, .buf = memory, .mr = MADE(ibv_reg_mr(id->pd, memory, PAGE, LOCAL)) };
}

static void hang_up(struct rdma_cm_id *id, struct end *e)
{
	await_cm(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	OK(rdma_disconnect(id));
	rdma_destroy_qp(id);
	OK(ibv_dereg_mr(e->mr));
	free(e->buf);
	OK(rdma_destroy_id(id));
}

static struct rdma_cm_id *listener;

static void listen_on_cm(void)
{
	struct sockaddr_in address = service_address();

	OK(rdma_create_id(MADE(rdma_create_event_channel()), &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
	OK(rdma_listen(listener, 1));
}

static void serve_one_client(void)
{
	struct rdma_event_channel *channel = listener->channel;
	struct rdma_cm_id *id = await_cm(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct end e = add_queues(id);

	OK(try_receive(&e, 1, SGE(e.mr, 0, PAGE), 1));
	OK(rdma_accept(id, NULL));
	await_cm(channel, RDMA_CM_EVENT_ESTABLISHED);
	completes(id->recv_cq, 1, IBV_WC_SUCCESS);
	expect_pattern(e.buf, 0, 100);
	hang_up(id, &e);
	OK(rdma_destroy_id(listener));
	rdma_destroy_event_channel(channel);
}

static void be_a_client(void)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct sockaddr_in address = service_address();
	struct rdma_cm_id *id;

	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, WAIT_MS));
	await_cm(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, WAIT_MS));
	await_cm(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	struct end e = add_queues(id);

	OK(rdma_connect(id, &(struct rdma_conn_param){ "hello", 5, .retry_count = 7 }));
	await_cm(channel, RDMA_CM_EVENT_ESTABLISHED);
	fill(e.buf, 100);
	OK(try_post(&e, request(IBV_WR_SEND, 1, SGE(e.mr, 0, 100))));
	completes(id->send_cq, 1, IBV_WC_SUCCESS);
	OK(rdma_disconnect(id));
	hang_up(id, &e);
	rdma_destroy_event_channel(channel);
}

USE(rdma_cm_between_threads)
{
	listen_on_cm();
	pthread_t thread = start(serve_one_client);

	be_a_client();
	OK(pthread_join(thread, NULL));
}

static void serve_from_a_process(int socket)
{
	listen_on_cm();
	meet(socket);
	serve_one_client();
}

USE(rdma_cm_between_processes)
{
	struct process peer = spawn(serve_from_a_process);

	meet(peer.socket);
	be_a_client();
	expect_exit(peer);
}
