/* Cases for the kernel's side of the stock provider, on the conformance harness. */
#include "harness.h"

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/time.h>

/* ---- Doorbells ---- */

static void *exchange_with_signals_blocked(void *unused)
{
	sigset_t all;

	sigfillset(&all);
	OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
	exchange(1, 0);
	return unused;
}

CASE(doorbell_from_a_thread_that_blocks_signals)
{
	rc_pair();
	OK(pthread_join(start_thread(exchange_with_signals_blocked, NULL), NULL));
}

static void *volatile expected_fault;

static void on_bus_error(int number, siginfo_t *info, void *registers)
{
	_exit(info->si_addr == expected_fault ? EXIT_SUCCESS : EXIT_FAILURE);
}

CASE(program_gets_its_own_bus_errors_only)
{
	stack_t small = { .ss_sp = blank_pages(4 * PAGE), .ss_size = 4 * PAGE };
	struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK };

	rc_pair();
	OK(sigaltstack(&small, NULL));
	OK(sigaction(SIGBUS, &action, NULL));
	exchange(1, 0);
	expected_fault = MADE(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0));
	*(volatile uint64_t *)expected_fault = 1;
	fail("expected a bus error, got none");
}

CASE(doorbell_on_lost_memory_fails_the_request)
{
	rc_pair();
	receive(1, PAGE);
	int file = memfd_create("truncated", 0);

	OK(ftruncate(file, PAGE));
	struct ibv_mr *mr = reg(MADE(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0)), PAGE, 0);

	OK(ftruncate(file, 0));
	run_failing(request(IBV_WR_SEND, 1, SGE(mr, 0, PAGE)), IBV_WC_LOC_PROT_ERR);
}

/* Both number their CQs alike, so only the page tells their doorbells apart. */
CASE(two_contexts_keep_their_doorbells_apart)
{
	channel_pair();
	struct end first_a = A, first_b = B;
	struct ibv_comp_channel *first_channel = config.channel;

	context = NULL;
	channel_pair();
	OK(ibv_req_notify_cq(first_b.recv_cq, 0));
	exchange(1, 0);
	expect_no_notification();
	OK(ibv_close_device(context));
	A = first_a, B = first_b, config.channel = first_channel;
	exchange(2, 0);
	expect_notification();
}

/* ---- Commands that are written by hand ---- */

static int command(uint32_t number, const void *body, size_t length, size_t reply_length)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		uint8_t body[256];
	} message = { { number, (sizeof(message.header) + length) / 4, reply_length / 4 } };

	memcpy(message.body, body, length);
	return write(context->cmd_fd, &message, sizeof(message.header) + length) < 0 ? errno : 0;
}

CASE(bad_commands_are_refused)
{
	struct ib_uverbs_query_port_resp reply;
	struct ib_uverbs_query_port query = { .response = (uintptr_t)&reply, .port_num = PORT };
	uint32_t missing = 12345;

	open_device();
	OK(command(IB_USER_VERBS_CMD_QUERY_PORT, &query, sizeof(query), sizeof(reply)));
	EQUAL(command(IB_USER_VERBS_CMD_QUERY_PORT, &query, sizeof(query), 8), ENOSPC);
	EQUAL(command(IB_USER_VERBS_CMD_QUERY_PORT, &query, 8, sizeof(reply)), ENOSPC);
	query.response = 8;
	EQUAL(command(IB_USER_VERBS_CMD_QUERY_PORT, &query, sizeof(query), sizeof(reply)), EFAULT);
	EQUAL(command(IB_USER_VERBS_CMD_DEALLOC_PD, &missing, sizeof(missing), 0), ENOENT);
	EQUAL(command(IB_USER_VERBS_CMD_CLOSE_XRCD, &missing, sizeof(missing), 0), EOPNOTSUPP);
}

CASE(memory_that_cannot_be_written_is_refused_with_nothing_made)
{
	void *page = MADE(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	uint64_t reply[4];

	open_device();
	struct ib_uverbs_alloc_mw alloc = { (uintptr_t)page, pd->handle, IBV_MW_TYPE_2 };
	struct {
		struct ib_uverbs_create_cq generic;
		uint64_t ring;
	} cq = { { .response = (uintptr_t)reply, .cqe = 4, .comp_channel = -1 }, (uintptr_t)page };

	EQUAL(command(IB_USER_VERBS_CMD_ALLOC_MW, &alloc, sizeof(alloc), 8), EFAULT);
	EQUAL(command(IB_USER_VERBS_CMD_CREATE_CQ, &cq, sizeof(cq), sizeof(reply)), EFAULT);
	cq.ring = (uintptr_t)blank_pages(PAGE);
	OK(command(IB_USER_VERBS_CMD_CREATE_CQ, &cq, sizeof(cq), sizeof(reply)));
	EQUAL(write(context->cmd_fd, page, SIZE_MAX / 2) == -1 && errno == EINVAL, true);
	OK(ibv_dealloc_pd(pd));
}

/* No release of the provider asks for one. */
CASE(window_holds_its_domain)
{
	open_device();
	struct ib_uverbs_alloc_mw_resp reply;
	struct ib_uverbs_alloc_mw alloc = { (uintptr_t)&reply, pd->handle, IBV_MW_TYPE_2 };

	OK(command(IB_USER_VERBS_CMD_ALLOC_MW, &alloc, sizeof(alloc), sizeof(reply)));
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	OK(command(IB_USER_VERBS_CMD_DEALLOC_MW, &reply.mw_handle, sizeof(reply.mw_handle), 0));
	OK(ibv_dealloc_pd(pd));
}

/* Another compiler may choose any of these forms. The word names no queue. */
CASE(every_form_of_store_is_stepped_over)
{
	uint64_t reply[3], offset, address = (uintptr_t)reply;

	open_device();
	OK(command(IB_USER_VERBS_CMD_ALLOC_PD, &address, sizeof(address), 20));
	memcpy(&offset, (char *)reply + 12, sizeof(offset));
	void *page = MADE(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, context->cmd_fd, offset));
	uint64_t steps = 0, vector = 0;

	asm volatile("mov %[page], %%r12; mov %[page], %%r13; xor %%ecx, %%ecx; mov $-1, %%r9\n"
		     "movq %%r9, %%xmm0; stc\n"
		     "mov %%r9, (%[page]); adc $0, %[steps]; stc\n"
		     "mov %%r9, (%%r12); adc $0, %[steps]; stc\n"
		     "mov %%r9, (%%r13); adc $0, %[steps]; stc\n"
		     "mov %%r9, (%%rcx,%%r12); adc $0, %[steps]; stc\n"
		     "mov %%r9, (,%%r12); adc $0, %[steps]; sub $256, %%r13; stc\n"
		     "mov %%r9, 256(%%r13); adc $0, %[steps]\n"
		     "movq %%xmm0, %[vector]"
		     : [steps] "+&r"(steps), [vector] "=r"(vector)
		     : [page] "d"(page)
		     : "rcx", "r9", "r12", "r13", "xmm0", "cc", "memory");
	EQUAL(steps, 6);
	EQUAL(vector, UINT64_MAX);
}

/* ---- Queues ---- */

CASE(resize_keeps_completions_in_order)
{
	config.cq_depth = 4;
	rc_pair();
	for (int size = 8, id = 0; size <= 64; size *= 2) {
		int first = id;

		for (; id < first + 3; id++) {
			receive(id, PAGE);
			run(request(IBV_WR_SEND, id, SGE(A.mr, 0, 8)));
		}
		OK(ibv_resize_cq(B.recv_cq, size));
		EQUAL(B.recv_cq->cqe >= size, true);
		while (first < id)
			received(first++);
		for (int lap = 0; lap < 5 * size; lap++)
			exchange(id++, 0);
	}
}

/* ---- Events ---- */

/* libibverbs waits for as many acknowledgements as the kernel says that it gave events. */
CASE(destroy_counts_only_the_events_that_were_read)
{
	channel_pair();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	exchange(1, 0);
	expect_notification();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	exchange(2, 0);
	EQUAL(readable(config.channel->fd, WAIT_MS), true);
	OK(ibv_destroy_qp(B.qp));
	OK(ibv_destroy_cq(B.recv_cq));
	expect_no_notification();
}

CASE(destroy_counts_async_events)
{
	create_pair();
	advance(&A, IBV_QPS_RTS);
	advance(&B, IBV_QPS_RTR);
	exchange(1, 0);
	EQUAL(expect_event(IBV_EVENT_COMM_EST).element.qp == B.qp, true);
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 2, SGE(A.mr, 0, 8));

	aim(&wr, (uintptr_t)B.buf, ~B.mr->rkey);
	run_failing(wr, IBV_WC_REM_ACCESS_ERR);
	EQUAL(readable(context->async_fd, WAIT_MS), true);
	OK(ibv_destroy_qp(B.qp));
	EQUAL(readable(context->async_fd, 0), false);
}

static void *await_notification(void *unused)
{
	struct ibv_cq *cq;
	void *cq_context;

	return (void *)(intptr_t)(ibv_get_cq_event(config.channel, &cq, &cq_context) ? errno : 0);
}

static void ignore(int number)
{
}

CASE(waiting_for_an_event_is_like_a_read)
{
	struct itimerval often = { { .tv_usec = 5000 }, { .tv_usec = 5000 } };
	void *result;

	channel_pair();
	pthread_t waiter = start_thread(await_notification, NULL);

	/* Only the handler of the signal that comes decides whether the wait goes on. */
	OK(sigaction(SIGUSR2, &(struct sigaction){ .sa_handler = ignore }, NULL));
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL));
	for (int i = 0; i < 10; i++) {
		usleep(5000);
		OK(pthread_kill(waiter, SIGUSR1));
	}
	OK(pthread_cancel(waiter));
	OK(pthread_join(waiter, &result));
	EQUAL(result == PTHREAD_CANCELED, true);

	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	OK(setitimer(ITIMER_REAL, &often, NULL));
	EQUAL((intptr_t)await_notification(NULL), EINTR);

	OK(fcntl(config.channel->fd, F_SETFL, O_NONBLOCK));
	EQUAL((intptr_t)await_notification(NULL), EAGAIN);
}
