/* The cases of rust.rs through libibverbs, and a connection through librdmacm.
 * Prints a line for each figure: its name, a tab, and its value. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? 0 : (perror(#condition), exit(1), 0))

enum { ROUNDS = 200, DEPTH = 128, GIB = 1 << 30, MOST_QPS = 65000, MOST_REGIONS = 100000 };
enum { MILLISECOND = 8 }; /* a QP's timeout of about that long */

static struct ibv_device *device;
static struct ibv_pd *pd;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 3}};
static char *untouched;
static struct rdma_event_channel *callers, *listeners;
static struct rdma_cm_id *listener;

static double micros(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double resident_bytes(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	long pages;

	CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
	fclose(file);
	return pages * sysconf(_SC_PAGESIZE);
}

static int by_value(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void medians(const char *making, const char *ending, void *(*make)(void), int (*end)())
{
	double times[2][ROUNDS];

	for (int round = 0; round < ROUNDS; round++) {
		double start = micros();
		void *object = make();
		double made = micros();

		CHECK(object && !end(object));
		times[1][round] = micros() - made;
		times[0][round] = made - start;
	}
	for (int step = 0; step < 2; step++) {
		qsort(times[step], ROUNDS, sizeof(double), by_value);
		printf("%s, µs\t%f\n", step ? ending : making, times[step][ROUNDS / 2]);
	}
}

static void *open_device(void) { return ibv_open_device(device); }
static void *create_cq(void) { return ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0); }
static void *create_ah(void) { return ibv_create_ah(pd, &path); }
static void *register_page(void) { return ibv_reg_mr(pd, untouched, 4096, IBV_ACCESS_LOCAL_WRITE); }
static void *register_gib(void) { return ibv_reg_mr(pd, untouched, GIB, IBV_ACCESS_LOCAL_WRITE); }

static void *create_srq(void)
{
	return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}});
}

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr wanted = {.send_cq = send_cq, .recv_cq = recv_cq,
					  .cap = {DEPTH, DEPTH, 6, 6, 96}, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);

	CHECK(qp);
	return qp;
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr to = {.port_num = 1, .path_mtu = IBV_MTU_4096, .ah_attr = path,
				 .dest_qp_num = peer, .timeout = MILLISECOND, .retry_cnt = 7};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC};

	for (int step = 0; step < 3; step++) {
		to.qp_state = IBV_QPS_INIT + step;
		CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | masks[step]));
	}
}

static void *connected_qp(void)
{
	struct ibv_qp *qp = create_qp();

	connect_qp(qp, qp->qp_num);
	return qp;
}

/* Gives the time that opening took. */
static double set_up(int completions)
{
	double start = micros(), took;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(devices && (device = devices[0]) && (context = open_device()));
	took = micros() - start;
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(send_cq = ibv_create_cq(context, completions, NULL, NULL, 0));
	CHECK(recv_cq = ibv_create_cq(context, completions, NULL, NULL, 0));
	CHECK(!ibv_query_gid(context, 1, path.grh.sgid_index, &path.grh.dgid));
	untouched = mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(untouched != MAP_FAILED);
	return took;
}

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	CHECK(!rdma_get_cm_event(channel, &event) && event->event == type);
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = {.cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};

	CHECK(!rdma_create_qp(id, NULL, &wanted));
	return id;
}

/* Gives the caller's id, whose context is the other end's. */
static void *connection(void)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(callers, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 1000));
	CHECK(!rdma_resolve_route(await(callers, RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
	CHECK(!rdma_connect(with_qp(await(callers, RDMA_CM_EVENT_ROUTE_RESOLVED)), NULL));
	CHECK(!rdma_accept(with_qp(await(listeners, RDMA_CM_EVENT_CONNECT_REQUEST)), NULL));
	await(callers, RDMA_CM_EVENT_ESTABLISHED);
	id->context = await(listeners, RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static int disconnect(struct rdma_cm_id *id)
{
	struct rdma_cm_id *other = id->context;

	CHECK(!rdma_disconnect(id));
	CHECK(!rdma_disconnect(await(listeners, RDMA_CM_EVENT_DISCONNECTED)));
	rdma_destroy_qp(await(callers, RDMA_CM_EVENT_DISCONNECTED));
	rdma_destroy_qp(other);
	return rdma_destroy_id(id) || rdma_destroy_id(other);
}

static void single_calls(void)
{
	struct sockaddr_in here = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};

	printf("Open the first device, µs\t%f\n", set_up(2 * DEPTH));
	medians("Open another", "Close it", open_device, ibv_close_device);
	medians("Create a CQ", "Destroy the CQ", create_cq, ibv_destroy_cq);
	medians("Create an SRQ", "Destroy the SRQ", create_srq, ibv_destroy_srq);
	medians("Create and connect a QP", "Destroy the QP", connected_qp, ibv_destroy_qp);
	medians("Create an address handle", "Destroy the handle", create_ah, ibv_destroy_ah);
	medians("Register 4 KiB", "Deregister 4 KiB", register_page, ibv_dereg_mr);
	medians("Register 1 GiB", "Deregister 1 GiB", register_gib, ibv_dereg_mr);
	CHECK((callers = rdma_create_event_channel()) && (listeners = rdma_create_event_channel()));
	CHECK(!rdma_create_id(listeners, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&here) && !rdma_listen(listener, 1));
	medians("Connect with rdma_cm, both ends", "Disconnect and destroy both", connection,
		disconnect);
}

#define EACH(count) for (int at = 0; at < (count); at++)

/* Prints the time that the statements take, for each of `count` objects. */
#define TIMED(count, figure, ...)                                                                  \
	do {                                                                                       \
		double start = micros();                                                           \
		__VA_ARGS__;                                                                       \
		printf(figure ", µs\t%f\n", (micros() - start) / (count));                         \
	} while (0)

static struct ibv_qp *qps[MOST_QPS];
static uint32_t peers[MOST_QPS];

static void print_growth(int count, const char *figure, double before)
{
	printf("%s, bytes\t%f\n", figure, (resident_bytes() - before) / count);
}

static void tell(int socket, int count)
{
	EACH(count) peers[at] = qps[at]->qp_num;
	CHECK(write(socket, peers, 4 * count) == 4 * count);
}

static void hear(int socket, int count)
{
	CHECK(recv(socket, peers, 4 * count, MSG_WAITALL) == 4 * count);
}

static void receive_on_each(int count)
{
	struct ibv_recv_wr empty = {0}, *bad;

	EACH(count) CHECK(!ibv_post_recv(qps[at], &empty, &bad));
}

static void send_on_each(int count, enum ibv_wc_status expected)
{
	struct ibv_send_wr empty = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	struct ibv_wc wc;
	int found;

	EACH(count) CHECK(!ibv_post_send(qps[at], &empty, &bad));
	EACH(count) {
		while (!(found = ibv_poll_cq(send_cq, 1, &wc)))
			;
		CHECK(found == 1 && wc.status == expected);
	}
}

/* Takes one SEND on each QP, and waits to be killed. */
static void be_peer(int socket, int count)
{
	set_up(2 * count);
	EACH(count) qps[at] = create_qp();
	tell(socket, count);
	hear(socket, count);
	EACH(count) connect_qp(qps[at], peers[at]);
	receive_on_each(count);
	tell(socket, 1);
	hear(socket, 1);
}

static void many_objects(int regions, int count)
{
	static struct ibv_mr *made[MOST_REGIONS];
	int sockets[2], peer;
	double before;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && (peer = fork()) >= 0);
	close(sockets[!peer]);
	if (!peer)
		return be_peer(sockets[0], count);
	hear(sockets[1], count);
	set_up(2 * count);

	before = resident_bytes();
	TIMED(regions, "A region: register", EACH(regions) CHECK(made[at] = register_page()));
	print_growth(regions, "A region: resident", before);

	before = resident_bytes();
	TIMED(count, "A QP: create and connect",
	      EACH(count) connect_qp(qps[at] = create_qp(), peers[at]));
	print_growth(count, "A QP: resident", before);
	tell(sockets[1], count);
	hear(sockets[1], 1);
	TIMED(count, "A QP: its first receive posted and SEND completed", receive_on_each(count);
	      send_on_each(count, IBV_WC_SUCCESS));
	print_growth(count, "A QP: resident after those", before);
	CHECK(!kill(peer, SIGKILL) && wait(NULL) == peer);
	TIMED(count, "A QP: a SEND to a dead peer, with 7 retries",
	      send_on_each(count, IBV_WC_RETRY_EXC_ERR));
	TIMED(count, "A QP: destroy, with its flush unpolled",
	      EACH(count) CHECK(!ibv_destroy_qp(qps[at])));
	TIMED(regions, "A region: deregister", EACH(regions) CHECK(!ibv_dereg_mr(made[at])));
}

/* With an argument, it makes that many tenths of the most QPs and regions. */
int main(int count, char **arguments)
{
	int tenths = count > 1 ? atoi(arguments[1]) : 0;

	if (tenths)
		many_objects(MOST_REGIONS / 10 * tenths, MOST_QPS / 10 * tenths);
	else
		single_calls();
}
