/* A fork child makes new objects on a context or a protection domain that it has inherited. */
#include "traffic.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>

static struct ibv_context *inherited;

/* spawn() has a child open the device for itself. */
static void inheriting_peer(int socket)
{
	context = inherited;
	verbs_peer(socket);
}

static struct process spawn_heir(void (*body)(int))
{
	inherited = context;
	return spawn(body);
}

CASE(child_talks_to_its_parent_in_the_same_domain)
{
	rc_pair();
	struct end a = A, b = B;

	use_verbs_peer(spawn_heir(inheriting_peer));
	A = a, B = b;
	exchange(1, 0);
}

static void *make_a_region(void *domain)
{
	return MADE(ibv_reg_mr(domain, blank_pages(PAGE), PAGE, LOCAL));
}

static void race_to_the_first_call(int socket)
{
	pthread_t threads[4];
	void *regions[COUNT(threads)];

	context = inherited;
	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(make_a_region, pd);
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_join(threads[i], &regions[i]));
	for (size_t i = 0; i < COUNT(threads); i++) {
		EQUAL(ibv_dealloc_pd(pd), EBUSY);
		OK(ibv_dereg_mr(regions[i]));
	}
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
}

CASE(threads_of_a_child_share_one_domain)
{
	open_device();
	for (int round = 0; round < 10; round++)
		expect_exit(spawn_heir(race_to_the_first_call));
}

static struct ibv_mw *window;
static struct ibv_ah *handle;

static void make_one_of_each(void)
{
	srq_pair();
	struct ibv_ah_attr path = { .is_global = 1, .port_num = PORT,
				    .grh = { .dgid = gid.gid, .sgid_index = gid.gid_index, .hop_limit = 1 } };

	/* Older releases of the stock provider have no windows. */
	window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	EQUAL(window || errno == EOPNOTSUPP, true);
	handle = MADE(ibv_create_ah(pd, &path));
}

static void tidy_up_the_parents(int socket)
{
	struct end a = A;
	struct ibv_srq *old_srq = config.srq;
	struct ibv_mw *old_window = window;
	struct ibv_ah *old_handle = handle;
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = a.send_cq, .recv_cq = a.send_cq };

	context = inherited;
	make_one_of_each();
	EQUAL(ibv_create_qp(pd, &init) ? 0 : errno, EACCES);
	EQUAL(ibv_destroy_qp(a.qp), EACCES);
	EQUAL(ibv_destroy_cq(a.send_cq), EACCES);
	EQUAL(ibv_destroy_srq(old_srq), EACCES);
	EQUAL(ibv_dereg_mr(a.mr), EACCES);
	EQUAL(ibv_destroy_ah(old_handle), EACCES);
	exchange(1, 0);
	if (window) {
		EQUAL(ibv_dealloc_mw(old_window), EACCES);
		OK(ibv_dealloc_mw(window));
	}
	OK(ibv_destroy_ah(handle));
}

/* The child's objects may have the same numbers as its parent's. */
CASE(inherited_objects_are_not_taken_for_new_ones)
{
	make_one_of_each();
	expect_exit(spawn_heir(tidy_up_the_parents));
	exchange(1, 0);
}

static void raise_an_event(void)
{
	OK(modify(&B, IBV_QPS_ERR, IBV_QP_STATE));
	EQUAL(readable(context->async_fd, WAIT_MS), true);
}

static void take_own_events(int socket)
{
	struct ibv_async_event event;
	int number = inherited->async_fd;

	context = inherited;
	srq_pair();
	EQUAL(ibv_get_async_event(context, &event) ? errno : 0, EAGAIN);
	EQUAL(context->async_fd, number);
	EQUAL(readable(number, 0), false);
	raise_an_event();
	EQUAL(expect_event(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == B.qp, true);
	channel_pair();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	exchange(1, 0);
	expect_notification();
}

CASE(parent_and_child_each_get_their_own_events)
{
	srq_pair();
	OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	raise_an_event();
	expect_exit(spawn_heir(take_own_events));
	EQUAL(expect_event(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == B.qp, true);
}

/* Each ancestor uses the context, and has gone by the time that the daemon does. */
static void become_a_daemon(int socket)
{
	int gone[2];

	OK(pipe(gone));
	for (int generation = 0; generation < 2; generation++) {
		rc_pair();
		exchange(1, 0);
		if (fork())
			_exit(0);
		setsid();
	}
	OK(close(gone[1]));
	OK(read(gone[0], &(char){ 0 }, 1));
	OK(chdir("/"));
	connect_both_ways(socket, SECOND);
	send_both_ways(socket);
	call_both_ways(socket, SECOND);
	tell(socket, 0);
}

CASE(daemon_keeps_its_context)
{
	struct process daemon = spawn(become_a_daemon);

	connect_both_ways(daemon.socket, FIRST);
	send_both_ways(daemon.socket);
	call_both_ways(daemon.socket, FIRST);
	hear(daemon.socket);
}

static void reuse_async_fd(int socket)
{
	int file = memfd_create("the program's", 0), number = inherited->async_fd;

	context = inherited;
	EQUAL(dup2(file, number), number);
	rc_pair();
	exchange(1, 0);
	EQUAL(write(number, "abc", 3), 3);
	EQUAL(lseek(file, 0, SEEK_END), 3);
}

CASE(a_file_in_place_of_async_fd_is_left_alone)
{
	open_device();
	expect_exit(spawn_heir(reuse_async_fd));
}

CASE(child_connects_after_its_parent_has_probed)
{
	rdma_free_devices(MADE(rdma_get_devices(NULL)));
	use_cm_peer(spawn(cm_peer));
}

/* librdmacm keeps its protection domain for as long as an id is bound. */
CASE(child_connects_in_the_cached_domain)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;

	OK(rdma_create_id(MADE(rdma_create_event_channel()), &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, WAIT_MS));
	struct rdma_cm_event *event;

	OK(rdma_get_cm_event(id->channel, &event));
	MADE(id->pd);
	for (int round = 0; round < 2; round++)
		use_cm_peer(spawn(cm_peer));
}
