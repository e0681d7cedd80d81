#include "traffic.h"

#include <rdma/rdma_cma.h>

enum { BYTES = 1000 };

void connect_both_ways(int socket, enum turn turn)
{
	open_device();
	create_pair();
	connect_over(socket, turn == FIRST ? &A : &B);
	connect_over(socket, turn == FIRST ? &B : &A);
}

void send_both_ways(int socket)
{
	memset(B.buf, BLANK, BYTES);
	receive(1, BYTES);
	meet(socket);
	post(request(IBV_WR_SEND, 2, SGE(A.mr, 0, BYTES)));
	sent(2);
	EQUAL(received(1).byte_len, BYTES);
	expect_pattern(B.buf, 0, BYTES);
	meet(socket);
}

static struct rdma_cm_id *expect_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	EQUAL(readable(channel->fd, WAIT_MS), true);
	OK(rdma_get_cm_event(channel, &event));
	struct rdma_cm_id *id = event->id;

	equal("the rdma_cm event", event->event, type);
	OK(rdma_ack_cm_event(event));
	return id;
}

/* The QP is in librdmacm's own protection domain, which a fork child may have inherited. */
static struct end end_of(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct end e = { .buf = blank_pages(BYTES) };

	OK(rdma_create_qp(id, NULL, &init));
	e.qp = id->qp;
	e.mr = MADE(ibv_reg_mr(id->pd, e.buf, BYTES, LOCAL));
	return e;
}

static void call_once(int socket, bool listens)
{
	struct sockaddr_in server = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct rdma_cm_id *first, *id;
	struct end e;

	if (getenv("BNXT_RE_ADDRESS"))
		server.sin_addr.s_addr = inet_addr(getenv("BNXT_RE_ADDRESS"));
	OK(rdma_create_id(channel, &first, NULL, RDMA_PS_TCP));
	if (listens) {
		OK(rdma_bind_addr(first, (struct sockaddr *)&server));
		OK(rdma_listen(first, 1));
		tell(socket, rdma_get_src_port(first));
		e = end_of(id = expect_cm(channel, RDMA_CM_EVENT_CONNECT_REQUEST));
		OK(try_receive(&e, 1, SGE(e.mr, 0, BYTES), 1));
		OK(rdma_accept(id, NULL));
		expect_cm(channel, RDMA_CM_EVENT_ESTABLISHED);
		completes(id->recv_cq, 1, IBV_WC_SUCCESS);
		expect_pattern(e.buf, 0, BYTES);
	} else {
		server.sin_port = hear(socket);
		OK(rdma_resolve_addr(id = first, NULL, (struct sockaddr *)&server, WAIT_MS));
		expect_cm(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
		OK(rdma_resolve_route(id, WAIT_MS));
		expect_cm(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
		e = end_of(id);
		fill(e.buf, BYTES);
		OK(rdma_connect(id, NULL));
		expect_cm(channel, RDMA_CM_EVENT_ESTABLISHED);
		OK(try_post(&e, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
						      .sg_list = SGE(e.mr, 0, BYTES), .num_sge = 1 }));
		completes(id->send_cq, 0, IBV_WC_SUCCESS);
	}
	meet(socket);
	OK(ibv_dereg_mr(e.mr));
	rdma_destroy_qp(id);
	if (id != first)
		OK(rdma_destroy_id(id));
	OK(rdma_destroy_id(first));
	rdma_destroy_event_channel(channel);
}

void call_both_ways(int socket, enum turn turn)
{
	call_once(socket, turn == FIRST);
	call_once(socket, turn == SECOND);
}

void verbs_peer(int socket)
{
	hear(socket);
	connect_both_ways(socket, SECOND);
	while (hear(socket))
		send_both_ways(socket);
}

void cm_peer(int socket)
{
	hear(socket);
	call_both_ways(socket, SECOND);
}

static void start(struct process peer)
{
	tell(peer.socket, 0);
	connect_both_ways(peer.socket, FIRST);
}

void befriend(struct process peer)
{
	start(peer);
	tell(peer.socket, true);
	send_both_ways(peer.socket);
}

void use_old_peer(struct process peer)
{
	tell(peer.socket, true);
	send_both_ways(peer.socket);
	tell(peer.socket, false);
	expect_exit(peer);
}

void use_verbs_peer(struct process peer)
{
	start(peer);
	use_old_peer(peer);
}

void use_cm_peer(struct process peer)
{
	tell(peer.socket, 0);
	call_both_ways(peer.socket, FIRST);
	expect_exit(peer);
}
