/* What our driver offers beyond the classic calls. It needs the newest headers. */
#include "harness.h"

#include <sys/mman.h>

enum { THREADS = 3, BATCHES = 2000 };

static struct ibv_qp_ex *builder;

static void builder_pair(void)
{
	create_pair();
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_RC,
		.send_cq = A.send_cq,
		.recv_cq = A.recv_cq,
		.cap = { config.depth, 1, 1, 1, 16 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};

	EQUAL(ibv_qp_to_qp_ex(A.qp) == NULL, true);
	A.qp = MADE(ibv_create_qp_ex(context, &init));
	builder = MADE(ibv_qp_to_qp_ex(A.qp));
	connect_ends(&A, &B);
}

/* Writes the id to the word of B that it numbers. */
static void build_write(uint64_t id)
{
	builder->wr_id = id;
	builder->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(builder, B.mr->rkey, (uintptr_t)B.buf + 8 * id);
	ibv_wr_set_inline_data(builder, &id, 8);
}

CASE(a_batch_is_posted_whole_or_not_at_all)
{
	config.depth = 4;
	builder_pair();
	ibv_wr_start(builder);
	for (int id = 0; id < 1000; id++)
		build_write(id);
	EQUAL(ibv_wr_complete(builder), ENOMEM);
	ibv_wr_start(builder);
	build_write(0);
	ibv_wr_abort(builder);
	expect_no_completion(A.send_cq);
	expect_blank(B.buf, 8000);

	ibv_wr_start(builder);
	for (int id = 0; id < 4; id++)
		build_write(id);
	OK(ibv_wr_complete(builder));
	for (int id = 0; id < 4; id++) {
		sent(id);
		EQUAL(*word(B.buf + 8 * id), id);
	}
}

static atomic_int completions[2 * THREADS * BATCHES];
static atomic_int completed;

static void poll_once(void)
{
	struct ibv_wc wc[3];
	int count = ibv_poll_cq(A.send_cq, 1 + completed % COUNT(wc), wc);

	for (int i = 0; i < count; i++) {
		EQUAL(wc[i].status, IBV_WC_SUCCESS);
		EQUAL(completions[wc[i].wr_id]++, 0);
		completed++;
	}
}

/* Long turns earn a thread the bias of each lock, which the others then take from it. */
static void *post_both_ways(void *number)
{
	for (uint64_t id = 2 * BATCHES * (uintptr_t)number, end = id + 2 * BATCHES; id < end; id += 2) {
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, id, &(struct ibv_sge){ (uintptr_t)&id, 8 });

		wr.send_flags |= IBV_SEND_INLINE;
		aim(&wr, (uintptr_t)B.buf + 8 * id, B.mr->rkey);
		while (try_post(&A, wr))
			poll_once();
		do {
			poll_once();
			ibv_wr_start(builder);
			build_write(id + 1);
		} while (ibv_wr_complete(builder));
	}
	return NULL;
}

CASE(threads_share_a_qp_and_its_cq)
{
	pthread_t threads[THREADS];

	builder_pair();
	for (uintptr_t i = 0; i < THREADS; i++)
		threads[i] = start_thread(post_both_ways, (void *)i);
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	while (completed < COUNT(completions))
		poll_once();
	for (size_t id = 0; id < COUNT(completions); id++)
		EQUAL(*word(B.buf + 8 * id), id);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	OK(ibv_query_rt_values_ex(context, &values));
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

CASE(a_timestamp_is_on_the_device_clock)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 8, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };

	create_pair();
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(context, &init));

	A.send_cq = ibv_cq_ex_to_cq(cq);
	A = sibling(&A);
	connect_ends(&A, &B);
	uint64_t before = device_clock();

	post(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)));
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
		usleep(50);
	uint64_t stamp = ibv_wc_read_completion_ts(cq);

	ibv_end_poll(cq);
	EQUAL(before <= stamp && stamp <= device_clock(), true);
}

CASE(a_refused_reregistration_leaves_the_region_as_it_was)
{
	uint8_t *read_only = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	rc_pair();
	EQUAL(ibv_rereg_mr(B.mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, LOCAL), IBV_REREG_MR_ERR_INPUT);
	EQUAL(ibv_rereg_mr(B.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, read_only, PAGE, 0), IBV_REREG_MR_ERR_CMD);
	EQUAL(errno, EFAULT);
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)));
	expect_pattern(B.buf, 0, 8);
	OK(ibv_rereg_mr(B.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, LOCAL));
	run_failing(request(IBV_WR_RDMA_WRITE, 2, SGE(A.mr, 0, 8)), IBV_WC_REM_ACCESS_ERR);
}

static int offer_a_second_region;

static void offer_part_of_a_buffer(int socket)
{
	struct ibv_buf *buffer;

	open_responder(socket);
	uint8_t *memory = MADE(ibv_alloc_buf(pd, 3 * PAGE, &buffer));

	refused("a range past the end", !ibv_reg_buf_mr(pd, buffer, memory + 1, 3 * PAGE, LOCAL));
	struct ibv_mr *mr = MADE(ibv_reg_buf_mr(pd, buffer, memory + PAGE, PAGE, LOCAL | REMOTE));

	if (offer_a_second_region)
		mr = MADE(ibv_reg_buf_mr(pd, buffer, memory + PAGE, PAGE, LOCAL | REMOTE));
	tell(socket, (uintptr_t)mr->addr);
	tell(socket, mr->rkey);
	expect_pattern(memory + PAGE, hear(socket), PAGE);
	EQUAL(memory[PAGE - 1] | memory[2 * PAGE], 0);
	OK(ibv_dereg_mr(mr));
	ibv_free_buf(buffer);
}

static void write_to_a_buffer(void)
{
	struct process peer = spawn(offer_part_of_a_buffer);

	open_requester(peer.socket);
	uint64_t address = hear(peer.socket), rkey = hear(peer.socket);

	/* The pauses let the direct mapping be set up, after which the writes are direct. */
	for (int from = 0; from <= 50; from++) {
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, from, SGE(A.mr, from, PAGE));

		aim(&wr, address, rkey);
		run(wr);
		usleep(5000);
	}
	tell(peer.socket, 50);
	expect_exit(peer);
}

CASE(a_peer_writes_to_an_allocated_buffer)
{
	write_to_a_buffer();
}

CASE(a_second_region_on_a_buffer_is_served_by_its_owner)
{
	offer_a_second_region = 1;
	write_to_a_buffer();
}

CASE(a_moved_region_stays_zero_based)
{
	struct ibv_send_wr wr;

	rc_pair();
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, B.buf + PAGE, 64, LOCAL | REMOTE | IBV_ACCESS_ZERO_BASED));

	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, B.buf, 64, 0));
	wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8));
	aim(&wr, 0, mr->rkey);
	run(wr);
	expect_pattern(B.buf, 0, 8);
}
