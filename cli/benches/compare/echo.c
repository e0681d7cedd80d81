// Request and reply as event-loop servers do it: both ends sleep in epoll_wait. Each client is a
// process with one connection and one request of 200 bytes in flight.
//
// echo tcp|verbs CLIENTS ROUNDS          prints the replies a second
// echo tcp|verbs CLIENTS ROUNDS PAUSE    sleeps PAUSE µs after each, and prints those a CPU second
#define _GNU_SOURCE
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(x) ((x) ? (void)0 : (perror(#x), exit(1)))
enum { BYTES = 200, DEPTH = 8, MAX_CLIENTS = 256, GID_INDEX = 3 };

struct connection {
	int socket;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char out[BYTES], in[BYTES];
};

static struct ibv_pd *pd;
static int epoll, pause_us;
// The CPU time of all the processes, without their set-up.
static _Atomic long *cpu_ns;

static long now(clockid_t clock)
{
	struct timespec t;
	clock_gettime(clock, &t);
	return t.tv_sec * 1000000000L + t.tv_nsec;
}

static void expect(struct connection *c)
{
	struct ibv_sge sge = { (uintptr_t)c->in, BYTES, c->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	MUST(!ibv_post_recv(c->qp, &wr, &bad));
}

static void connect_qp(struct connection *c)
{
	struct { union ibv_gid gid; uint32_t qp; } own, peer;
	MUST(c->channel = ibv_create_comp_channel(pd->context));
	MUST(c->cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, c->channel, 0));
	struct ibv_qp_init_attr init = { .send_cq = c->cq, .recv_cq = c->cq, .qp_type = IBV_QPT_RC,
					 .cap = { DEPTH, DEPTH, 1, 1, 0 }, .sq_sig_all = 1 };
	MUST(c->qp = ibv_create_qp(pd, &init));
	MUST(c->mr = ibv_reg_mr(pd, c, sizeof *c, IBV_ACCESS_LOCAL_WRITE));
	MUST(!ibv_query_gid(pd->context, 1, GID_INDEX, &own.gid));
	own.qp = c->qp->qp_num;
	MUST(write(c->socket, &own, sizeof own) == sizeof own && read(c->socket, &peer, sizeof peer) == sizeof peer);
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qp, .min_rnr_timer = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .dgid = peer.gid, .sgid_index = GID_INDEX, .hop_limit = 1 } } };
	MUST(!ibv_modify_qp(c->qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	expect(c);
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(c->qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(c->qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	MUST(!fcntl(c->channel->fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(c->cq, 0));
	MUST(write(c->socket, "", 1) == 1 && read(c->socket, &peer, 1) == 1);
}

static struct connection *adopt(int socket, int use_verbs)
{
	struct connection *c = calloc(1, sizeof *c);
	MUST(!setsockopt(c->socket = socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	if (!epoll)
		epoll = epoll_create1(0);
	if (use_verbs && !pd) {
		struct ibv_device **devices = ibv_get_device_list(NULL);
		MUST(devices && devices[0] && (pd = ibv_alloc_pd(ibv_open_device(devices[0]))));
	}
	if (use_verbs)
		connect_qp(c);
	struct epoll_event event = { EPOLLIN, { .ptr = c } };
	MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, use_verbs ? c->channel->fd : socket, &event));
	return c;
}

static void transmit(struct connection *c, long number)
{
	memcpy(c->out, &number, sizeof number);
	if (!c->qp)
		return MUST(write(c->socket, c->out, BYTES) == BYTES);
	struct ibv_sge sge = { (uintptr_t)c->out, BYTES, c->mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;
	MUST(!ibv_post_send(c->qp, &wr, &bad));
}

// Handles a readable descriptor, and gives the number that arrived, or 0.
static long take(struct connection *c)
{
	long number = 0;
	if (!c->qp) {
		if (read(c->socket, c->in, BYTES) == BYTES)
			return memcpy(&number, c->in, sizeof number), number;
		return close(c->socket), 0;
	}
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *unused;
	if (!ibv_get_cq_event(c->channel, &cq, &unused))
		ibv_ack_cq_events(cq, 1);
	MUST(!ibv_req_notify_cq(c->cq, 0));
	while (ibv_poll_cq(c->cq, 1, &wc) == 1) {
		MUST(wc.status == IBV_WC_SUCCESS);
		if (wc.opcode == IBV_WC_RECV)
			memcpy(&number, c->in, sizeof number), expect(c);
	}
	return number;
}

static void client(struct sockaddr_in address, int use_verbs, long rounds, int gate)
{
	int s = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!connect(s, (struct sockaddr *)&address, sizeof address));
	struct connection *c = adopt(s, use_verbs);
	MUST(read(gate, &s, 1) == 0);
	*cpu_ns -= now(CLOCK_PROCESS_CPUTIME_ID);
	for (long number = 1, got; number <= rounds; number++) {
		struct epoll_event event;
		transmit(c, number);
		while (epoll_wait(epoll, &event, 1, -1) != 1 || !(got = take(c)))
			;
		MUST(got == number);
		if (pause_us)
			usleep(pause_us);
	}
	*cpu_ns += now(CLOCK_PROCESS_CPUTIME_ID);
	exit(0);
}

int main(int argc, char **argv)
{
	if (argc < 4 || atoi(argv[2]) > MAX_CLIENTS)
		return fprintf(stderr, "usage: %s tcp|verbs CLIENTS ROUNDS [PAUSE]\n", argv[0]), 2;
	int use_verbs = !strcmp(argv[1], "verbs"), clients = atoi(argv[2]), gate[2], status;
	long rounds = atol(argv[3]);
	pause_us = argc > 4 ? atoi(argv[4]) : 0;
	cpu_ns = mmap(NULL, sizeof *cpu_ns, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, clients) && !pipe(gate));
	MUST(!getsockname(listener, (struct sockaddr *)&address, &(socklen_t){ sizeof address }));
	for (int i = 0; i < clients; i++)
		if (!fork())
			close(gate[1]), client(address, use_verbs, rounds, gate[0]);
	for (int i = 0; i < clients; i++)
		adopt(accept(listener, NULL, NULL), use_verbs);
	long start = now(CLOCK_MONOTONIC);
	*cpu_ns -= now(CLOCK_PROCESS_CPUTIME_ID);
	close(gate[1]);
	for (long left = clients * rounds, number; left;) {
		struct epoll_event events[MAX_CLIENTS];
		for (int ready = epoll_wait(epoll, events, MAX_CLIENTS, -1); ready-- > 0;)
			if ((number = take(events[ready].data.ptr)))
				transmit(events[ready].data.ptr, number), left--;
	}
	*cpu_ns += now(CLOCK_PROCESS_CPUTIME_ID);
	while (wait(&status) > 0)
		MUST(status == 0);
	printf("%.0f\n", 1e9 * clients * rounds / (pause_us ? *cpu_ns : now(CLOCK_MONOTONIC) - start));
}
