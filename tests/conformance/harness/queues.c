/* The device, its queue pairs and the contents of their memory. */
#include "private.h"

/* ---- Memory contents ---- */

/* Never BLANK, and different at offsets that are a page or a packet apart. */
static uint8_t pattern(size_t offset)
{
	return offset % 233;
}

void fill(uint8_t *memory, size_t length)
{
	for (size_t i = 0; i < length; i++)
		memory[i] = pattern(i);
}

void expect_pattern(const uint8_t *memory, size_t from, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (memory[i] != pattern(from + i))
			fail("expected byte %zu of %zu = %#x, got %#x", i, length,
			     pattern(from + i), memory[i]);
}

void expect_blank(const uint8_t *memory, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (memory[i] != BLANK)
			fail("expected untouched memory, got %#x at byte %zu", memory[i], i);
}

uint8_t *blank_pages(size_t length)
{
	void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return memset(made("mmap", memory), BLANK, length);
}

uint64_t *word(uint8_t *memory)
{
	return (uint64_t *)memory;
}

/* ---- Device and queue pairs ---- */

struct ibv_context *context;
struct ibv_device_attr device;
struct ibv_port_attr port;
struct ibv_gid_entry gid;
struct ibv_pd *pd;
struct end A, B;
struct ibv_ah *ah;

struct config config = {
	.type = IBV_QPT_RC, .depth = 16, .cq_depth = 1024, .access = REMOTE,
	.psn = 0x123456, .timeout = 17, .retry = 7, .rnr_retry = 7,
	.buffer = BUFFER, .wait_ms = WAIT_MS,
};

/* Takes the first RoCEv2 GID, and a link-local one only for want of another. */
static void choose_gid(void)
{
	bool found = false;

	for (int i = 0; i < port.gid_tbl_len; i++) {
		struct ibv_gid_entry entry;

		if (ibv_query_gid_ex(context, PORT, i, &entry, 0) ||
		    entry.gid_type != IBV_GID_TYPE_ROCE_V2)
			continue;
		bool link_local = entry.gid.raw[0] == 0xfe && entry.gid.raw[1] == 0x80;

		if (!found || !link_local)
			gid = entry;
		if (!link_local)
			return;
		found = true;
	}
	if (!found)
		fail("expected a RoCEv2 GID, got none");
}

void open_device(void)
{
	if (context)
		return;
	struct ibv_device **list = ibv_get_device_list(NULL);

	if (!list || !list[0])
		fail("expected an RDMA device, got none");
	context = MADE(ibv_open_device(list[0]));
	ibv_free_device_list(list);
	confine_device_threads();
	OK(ibv_query_device(context, &device));
	OK(ibv_query_port(context, PORT, &port));
	choose_gid();
	pd = MADE(ibv_alloc_pd(context));
}

bool is_broadcom(void)
{
	return device.vendor_id == 0x14e4;
}

uint32_t mtu(void)
{
	return 128u << port.active_mtu;
}

struct ibv_mr *reg(void *memory, size_t length, unsigned access)
{
	return MADE(ibv_reg_mr(pd, memory, length, access));
}

static struct ibv_ah_attr path(const struct end *e)
{
	return (struct ibv_ah_attr){
		.is_global = 1,
		.port_num = PORT,
		.grh = { .dgid = e->peer.gid, .sgid_index = gid.gid_index, .hop_limit = 64 },
	};
}

static void create_qp(struct end *e, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = config.type,
		.send_cq = e->send_cq,
		.recv_cq = e->recv_cq,
		.srq = srq,
		.sq_sig_all = config.sig_all,
		.cap = { config.depth, config.depth, 4, 4, config.inline_bytes },
	};

	e->qp = MADE(ibv_create_qp(pd, &init));
	e->cap = init.cap;
}

void create_end(struct end *e, struct ibv_srq *srq, struct ibv_comp_channel *channel)
{
	e->send_cq = MADE(ibv_create_cq(context, config.cq_depth, NULL, NULL, 0));
	e->recv_cq = MADE(ibv_create_cq(context, config.cq_depth, e, channel, 0));
	e->buf = blank_pages(config.buffer);
	e->mr = reg(e->buf, config.buffer, LOCAL | REMOTE);
	/* Last, so that Linux destroys it before the region when a process dies. */
	create_qp(e, srq);
}

struct end sibling(const struct end *model)
{
	struct end e = *model;

	create_qp(&e, model->qp->srq);
	return e;
}

struct address address_of(const struct end *e)
{
	return (struct address){ gid.gid, e->qp->qp_num, e->mr->rkey, (uintptr_t)e->buf };
}

void create_pair(void)
{
	open_device();
	create_end(&A, NULL, NULL);
	create_end(&B, config.srq, config.channel);
	A.peer = address_of(&B);
	B.peer = address_of(&A);
	fill(A.buf, config.buffer);
}

int modify(struct end *e, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = {
		.qp_state = state,
		.port_num = PORT,
		.qp_access_flags = config.access,
		.qkey = QKEY,
		.ah_attr = path(e),
		.path_mtu = port.active_mtu,
		.dest_qp_num = e->peer.qp_num,
		.rq_psn = config.psn,
		.sq_psn = config.psn,
		.max_dest_rd_atomic = 2,
		.max_rd_atomic = 2,
		.min_rnr_timer = 14, /* 1.28 ms */
		.timeout = config.timeout,
		.retry_cnt = config.retry,
		.rnr_retry = config.rnr_retry,
	};

	return ibv_modify_qp(e->qp, &attr, mask);
}

const struct step steps[3] = {
	{ IBV_QPS_INIT, INIT_MASK, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY },
	{ IBV_QPS_RTR, RTR_MASK, IBV_QP_STATE },
	{ IBV_QPS_RTS, RTS_MASK, IBV_QP_STATE | IBV_QP_SQ_PSN },
};

void advance(struct end *e, enum ibv_qp_state goal)
{
	for (size_t i = 0; i < COUNT(steps); i++) {
		int mask = config.type == IBV_QPT_RC ? steps[i].rc_mask : steps[i].ud_mask;

		if (steps[i].state > e->qp->state && steps[i].state <= goal)
			equal("ibv_modify_qp()", modify(e, steps[i].state, mask), 0);
	}
}

void connect_ends(struct end *a, struct end *b)
{
	a->peer = address_of(b);
	b->peer = address_of(a);
	advance(a, IBV_QPS_RTS);
	advance(b, IBV_QPS_RTS);
}

void connect_pair(void)
{
	connect_ends(&A, &B);
}

void rc_pair(void)
{
	create_pair();
	connect_pair();
}

void atomic_pair(void)
{
	open_device();
	skip_unless(device.atomic_cap != IBV_ATOMIC_NONE);
	rc_pair();
}

void ud_pair(void)
{
	config.type = IBV_QPT_UD;
	create_pair();
	connect_pair();
	struct ibv_ah_attr attr = path(&A);

	ah = MADE(ibv_create_ah(pd, &attr));
}

void srq_pair(void)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 16, .max_sge = 1 } };

	open_device();
	skip_unless(device.max_srq > 0);
	config.srq = MADE(ibv_create_srq(pd, &init));
	rc_pair();
}

void channel_pair(void)
{
	open_device();
	config.channel = MADE(ibv_create_comp_channel(context));
	rc_pair();
}

struct ibv_qp_attr query(struct end *e, int mask)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	OK(ibv_query_qp(e->qp, &attr, mask, &init));
	return attr;
}

void expect_state(struct end *e, enum ibv_qp_state expected)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "UNKNOWN" };
	int64_t deadline = now_ms() + WAIT_MS;
	enum ibv_qp_state got;

	while ((got = query(e, IBV_QP_STATE).qp_state) != expected) {
		if (now_ms() > deadline)
			fail("expected QP %c in %s, got %s", e == &A ? 'A' : 'B', names[expected],
			     names[got % COUNT(names)]);
		usleep(1000);
	}
}
