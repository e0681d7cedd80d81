/* Running out of something fails a call with its errno, and the next works once there is room. */
#include "harness.h"

#include <rdma/rdma_cma.h>
#include <stdio.h>

enum { DESCRIPTORS = 256, SILENCE = -1 };

#define TRY(step) do { if (!(step)) return errno; } while (0)

/* ---- Shortages ---- */

static int fillers[DESCRIPTORS], filler_count, capped;
static struct rlimit uncapped;

static void cap(int resource, rlim_t most)
{
	OK(getrlimit(capped = resource, &uncapped));
	OK(setrlimit(resource, &(struct rlimit){ most, uncapped.rlim_max }));
}

static void leave_descriptors(int free)
{
	cap(RLIMIT_NOFILE, DESCRIPTORS);
	while ((fillers[filler_count] = dup(STDERR_FILENO)) >= 0)
		filler_count++;
	while (free--)
		close(fillers[--filler_count]);
}

static void leave_memory(int half_mibs)
{
	FILE *file = MADE(fopen("/proc/self/statm", "r"));
	volatile char stack[256 * 1024]; /* it could not grow under the cap */
	long pages;

	stack[0] = stack[sizeof(stack) - 1] = 0;
	EQUAL(fscanf(file, "%ld", &pages), 1);
	fclose(file);
	cap(RLIMIT_AS, pages * sysconf(_SC_PAGESIZE) + half_mibs * (MIB / 2L));
}

static void leave_threads(int are_some)
{
	if (!are_some)
		cap(RLIMIT_NPROC, 0);
}

static void relieve(void)
{
	while (filler_count)
		close(fillers[--filler_count]);
	if (uncapped.rlim_max)
		OK(setrlimit(capped, &uncapped));
}

/* ---- Each step ---- */

static int open_end(struct end *e)
{
	static uint8_t buffer[8];
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_comp_channel *channel;
	struct ibv_device **list;

	TRY((list = ibv_get_device_list(NULL)) && list[0]);
	TRY(context = ibv_open_device(list[0]));
	TRY(pd = ibv_alloc_pd(context));
	TRY(channel = ibv_create_comp_channel(context));
	TRY(e->send_cq = init.send_cq = init.recv_cq = ibv_create_cq(context, 8, NULL, channel, 0));
	TRY(e->mr = ibv_reg_mr(pd, e->buf = buffer, sizeof(buffer), LOCAL | REMOTE));
	TRY(e->qp = ibv_create_qp(pd, &init));
	OK(ibv_query_port(context, PORT, &port));
	OK(ibv_query_gid(context, PORT, gid.gid_index = 3, &gid.gid));
	return 0;
}

/* Gives 0 or SILENCE. */
static int first_request(void)
{
	post(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)));
	enum ibv_wc_status status = any_completion(A.send_cq, 1).status;

	if (status == IBV_WC_RETRY_EXC_ERR)
		return SILENCE;
	EQUAL(status, IBV_WC_SUCCESS);
	return 0;
}

/* With no timeout, only a refusal can end a wait. */
static int first_connection(void)
{
	int error;

	if ((error = open_end(&A)) || (error = open_end(&B)))
		return error;
	config.timeout = 0;
	connect_pair();
	return 0;
}

static int first_message(void)
{
	return first_connection() ?: first_request();
}

static struct sockaddr_in server = { .sin_family = AF_INET };

static int listen_on(struct rdma_event_channel **channel)
{
	struct rdma_cm_id *id;

	TRY(*channel = rdma_create_event_channel());
	TRY(!rdma_create_id(*channel, &id, NULL, RDMA_PS_TCP));
	server.sin_port = 0;
	TRY(!rdma_bind_addr(id, (struct sockaddr *)&server) && !rdma_listen(id, 1));
	server.sin_port = rdma_get_src_port(id);
	return 0;
}

static int first_listener(void)
{
	struct rdma_event_channel *channel;

	return listen_on(&channel);
}

static void (*leave)(int);
static int (*attempt)(void), allowed;

static void try_and_recover(int socket)
{
	if (attempt == first_request)
		OK(first_connection());
	leave(allowed);
	int outcome = attempt();

	relieve();
	OK(attempt == first_request ? first_message() : attempt());
	tell(socket, outcome);
}

/* Allows a little more in each new process until it works, so that every step is the one to fail. */
static void sweep(void (*shortage)(int), int (*steps)(void), int expected)
{
	leave = shortage, attempt = steps;
	for (allowed = 0;; allowed++) {
		struct process process = spawn(try_and_recover);
		int outcome = hear(process.socket);

		expect_exit(process);
		if (!outcome)
			break;
		if (outcome != SILENCE)
			EQUAL(outcome, expected);
	}
	EQUAL(allowed > 0, true);
}

CASE(each_step_names_a_lack_of_descriptors)
{
	sweep(leave_descriptors, first_message, EMFILE);
	sweep(leave_descriptors, first_request, EMFILE);
	sweep(leave_descriptors, first_listener, EMFILE);
}

CASE(each_step_names_a_lack_of_memory)
{
	sweep(leave_memory, first_message, ENOMEM);
	sweep(leave_memory, first_request, ENOMEM);
	sweep(leave_memory, first_listener, ENOMEM);
}

CASE(each_step_names_a_lack_of_threads)
{
	sweep(leave_threads, first_message, EAGAIN);
	sweep(leave_threads, first_listener, EAGAIN);
}

CASE(a_lack_of_mappings_is_named)
{
	enum { MOST = 1 << 21 };
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	size_t bytes = (size_t)MOST * PAGE;
	uint8_t *pages = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	rc_pair();
	init.send_cq = init.recv_cq = A.send_cq;
	for (size_t at = PAGE; at < bytes && !mprotect(pages + at, PAGE, PROT_READ); at += 2 * PAGE)
		;
	/* Splitting stops just short of where mapping does, and these never merge. */
	for (int left = 4; left--;)
		mmap(NULL, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	equal("ibv_create_qp()", ibv_create_qp(pd, &init) ? 0 : errno, ENOMEM);
	OK(munmap(pages, bytes));
	MADE(ibv_create_qp(pd, &init));
	exchange(1, 0);
}

/* ---- A heap with nothing left ---- */

CASE(a_full_heap_aborts_nothing)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	void *hoard = NULL, **block;

	rc_pair();
	exchange(1, 0);
	init.send_cq = init.recv_cq = A.send_cq;
	leave_memory(0);
	for (size_t size = MIB; size >= 16; size -= size > 1024 ? size / 2 : 16)
		while ((block = malloc(size)))
			*block = hoard, hoard = block;
#define NO_MEMORY(call) equal(#call, (call) ? 0 : errno, ENOMEM)
	NO_MEMORY(ibv_open_device(context->device));
	NO_MEMORY(ibv_alloc_pd(context));
	NO_MEMORY(ibv_create_cq(context, 8, NULL, NULL, 0));
	NO_MEMORY(ibv_create_qp(pd, &init));
	NO_MEMORY(ibv_reg_mr(pd, A.buf, 8, LOCAL));
	exchange(2, 0);
	OK(ibv_destroy_qp(B.qp));
	relieve();
	rc_pair();
	exchange(3, 0);
}

/* ---- The accepting side ---- */

static struct rdma_cm_event next_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event, copy;

	EQUAL(readable(channel->fd, WAIT_MS), true);
	OK(rdma_get_cm_event(channel, &event));
	copy = *event;
	OK(rdma_ack_cm_event(event));
	return copy;
}

static struct rdma_conn_param terms = { .qp_num = 0x12345 };

static void short_listener(int socket)
{
	struct rdma_event_channel *channel;

	/* The descriptor that is kept for refusals is of use only below the limit. */
	cap(RLIMIT_NOFILE, DESCRIPTORS);
	OK(listen_on(&channel));
	leave_descriptors(0);
	tell(socket, server.sin_port);
	hear(socket);
	relieve();
	tell(socket, 0);
	OK(rdma_accept(next_event(channel).id, &terms));
	hear(socket);
}

static struct rdma_cm_event call(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;

	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, WAIT_MS));
	OK(rdma_resolve_route(next_event(channel).id, WAIT_MS));
	OK(rdma_connect(next_event(channel).id, &terms));
	return next_event(channel);
}

CASE(a_listener_with_no_descriptor_rejects_and_recovers)
{
	struct process listener = spawn(short_listener);
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());

	server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	server.sin_port = hear(listener.socket);
	struct rdma_cm_event event = call(channel);

	EQUAL(event.event, RDMA_CM_EVENT_REJECTED);
	EQUAL(event.status, 3);
	meet(listener.socket);
	EQUAL(call(channel).event, RDMA_CM_EVENT_CONNECT_RESPONSE);
	tell(listener.socket, 0);
	expect_exit(listener);
}
