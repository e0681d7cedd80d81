/*
 * What the gallery's programs share. Each program makes one mistake:
 *
 *   cc -o mistake write_past_end.c -libverbs && bnxt-re run ./mistake
 *
 * Its comment quotes what it is told, after "Says:". A name in braces stands
 * for a number that the program prints. One that "Hangs" needs --explain, or
 * an interrupt.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	SIZE = 4096,
	DEPTH = 16,
	QKEY = 0x1111,
	LOCAL = IBV_ACCESS_LOCAL_WRITE,
	REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

/* What one end tells the other. */
struct card {
	int pid;
	uint32_t qp, rkey;
	uint64_t address;
};

/* A QP, with a region of SIZE bytes, and right values for everything. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct ibv_sge sge;
	struct ibv_send_wr wr;
	struct card peer;
};

/* Gives up as most programs do, with nothing but a line number. */
#define must(condition) ((condition) ? (void)0 : (printf("failed at line %d\n", __LINE__), exit(1)))

static inline void show(const char *name, uint64_t number)
{
	printf("%s=%#lx\n", name, (unsigned long)number);
}

static inline struct end open_end(enum ibv_qp_type type)
{
	struct end e = { .context = ibv_open_device(ibv_get_device_list(NULL)[0]) };

	setlinebuf(stdout);
	must(e.context && (e.pd = ibv_alloc_pd(e.context)));
	must(e.cq = ibv_create_cq(e.context, 4 * DEPTH, NULL, NULL, 0));
	must(e.mr = ibv_reg_mr(e.pd, aligned_alloc(SIZE, SIZE), SIZE, LOCAL | REMOTE));
	e.init = (struct ibv_qp_init_attr){
		.send_cq = e.cq, .recv_cq = e.cq, .qp_type = type, .cap = { DEPTH, DEPTH, 1, 1, 0 },
	};
	must(e.qp = ibv_create_qp(e.pd, &e.init));
	e.attr = (struct ibv_qp_attr){
		.port_num = 1, .qp_access_flags = REMOTE, .qkey = QKEY, .path_mtu = IBV_MTU_1024,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = 12, .timeout = 8,
		.retry_cnt = 2, .rnr_retry = 2, .dest_qp_num = e.qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 3, .hop_limit = 1 } },
	};
	must(!ibv_query_gid(e.context, 1, 3, &e.attr.ah_attr.grh.dgid));
	e.sge = (struct ibv_sge){ (uintptr_t)e.mr->addr, 64, e.mr->lkey };
	e.wr = (struct ibv_send_wr){ .wr_id = 7, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED };
	e.peer = (struct card){ getpid(), e.qp->qp_num, e.mr->rkey, (uintptr_t)e.mr->addr };
	return e;
}

/* An end whose peer is itself. */
static inline struct end alone(enum ibv_qp_type type)
{
	struct end e = open_end(type);

	printf("pid=%d\n", getpid());
	show("qp", e.qp->qp_num);
	show("lkey", e.mr->lkey);
	show("buffer", e.sge.addr);
	return e;
}

static inline void move(struct end *e, enum ibv_qp_state state, int mask)
{
	e->attr.qp_state = state;
	must(!ibv_modify_qp(e->qp, &e->attr, mask));
}

static inline void to_init(struct end *e)
{
	move(e, IBV_QPS_INIT, TO_INIT | (e->qp->qp_type == IBV_QPT_RC ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY));
}

static inline void to_rts(struct end *e)
{
	int rc = e->qp->qp_type == IBV_QPT_RC;

	to_init(e);
	move(e, IBV_QPS_RTR, rc ? TO_RTR : IBV_QP_STATE);
	move(e, IBV_QPS_RTS, rc ? TO_RTS : IBV_QP_STATE | IBV_QP_SQ_PSN);
}

/* Posts e->wr, to the peer's QP or its region. */
static inline int post(struct end *e, enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr wr = e->wr, *bad;

	wr.opcode = opcode;
	wr.sg_list = &e->sge;
	if (e->qp->qp_type == IBV_QPT_UD) {
		must(wr.wr.ud.ah = ibv_create_ah(e->pd, &e->attr.ah_attr));
		wr.wr.ud.remote_qpn = e->peer.qp;
		wr.wr.ud.remote_qkey = e->attr.qkey;
	} else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = e->peer.address;
		wr.wr.atomic.rkey = e->peer.rkey;
	} else {
		wr.wr.rdma.remote_addr = e->peer.address;
		wr.wr.rdma.rkey = e->peer.rkey;
	}
	return ibv_post_send(e->qp, &wr, &bad);
}

static inline int post_receive(struct end *e, uint64_t id)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &e->sge, .num_sge = 1 }, *bad;

	return ibv_post_recv(e->qp, &wr, &bad);
}

/* The status of the next completion. */
static inline int await(struct end *e)
{
	struct ibv_wc wc;
	int found;

	while (!(found = ibv_poll_cq(e->cq, 1, &wc)))
		usleep(100);
	must(found == 1);
	return wc.status;
}

/* Posts a request, which has to succeed. */
static inline void perform(struct end *e, enum ibv_wr_opcode opcode)
{
	must(!post(e, opcode) && await(e) == IBV_WC_SUCCESS);
}

static int line;

static inline void part(void)
{
	close(line);
	wait(NULL);
}

/* An end whose peer is another process, which has run `prepare`. It lasts as long as this one. */
static inline struct end with_peer(enum ibv_qp_type type, void (*prepare)(struct end *))
{
	int lines[2];
	struct ibv_wc wc;

	must(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines));
	int is_peer = !fork();
	line = lines[is_peer];
	close(lines[!is_peer]);
	struct end e = is_peer ? open_end(type) : alone(type);
	struct card own = e.peer;

	if (!is_peer)
		must(write(line, &own, sizeof own) > 0);
	must(read(line, &e.peer, sizeof own) > 0);
	e.attr.dest_qp_num = e.peer.qp;
	if (is_peer) {
		prepare(&e);
		own.rkey = e.mr ? e.mr->rkey : own.rkey;
		must(write(line, &own, sizeof own) > 0);
		while (recv(line, &own, 1, MSG_DONTWAIT))
			ibv_poll_cq(e.cq, 1, &wc), usleep(1000);
		ibv_query_qp(e.qp, &e.attr, IBV_QP_STATE, &e.init);
		ibv_poll_cq(e.cq, 1, &wc);
		exit(0);
	}
	atexit(part);
	printf("peer_pid=%d\n", e.peer.pid);
	show("peer_qp", e.peer.qp);
	show("rkey", e.peer.rkey);
	show("region", e.peer.address);
	return e;
}
