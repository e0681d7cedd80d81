/* Work requests, and their completions and events. */
#include "private.h"

#include <poll.h>

/* ---- Work requests ---- */

struct ibv_sge span(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

void aim(struct ibv_send_wr *wr, uint64_t address, uint32_t rkey)
{
	if (is_atomic(wr->opcode)) {
		wr->wr.atomic.remote_addr = address;
		wr->wr.atomic.rkey = rkey;
	} else {
		wr->wr.rdma.remote_addr = address;
		wr->wr.rdma.rkey = rkey;
	}
}

struct ibv_send_wr request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge *sge)
{
	struct ibv_send_wr wr = {
		.wr_id = id,
		.opcode = opcode,
		.sg_list = sge,
		.num_sge = sge != NULL,
		.send_flags = IBV_SEND_SIGNALED,
	};

	if (config.type == IBV_QPT_UD) {
		wr.wr.ud.ah = ah;
		wr.wr.ud.remote_qpn = A.peer.qp_num;
		wr.wr.ud.remote_qkey = QKEY;
	} else {
		aim(&wr, A.peer.buffer, A.peer.rkey);
	}
	return wr;
}

int try_post(struct end *e, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	return ibv_post_send(e->qp, &wr, &bad);
}

void post(struct ibv_send_wr wr)
{
	equal("ibv_post_send()", try_post(&A, wr), 0);
}

void post_unsignalled(struct ibv_send_wr wr)
{
	wr.send_flags &= ~IBV_SEND_SIGNALED;
	post(wr);
}

int try_receive(struct end *e, uint64_t id, struct ibv_sge *list, int entries)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list, .num_sge = entries }, *bad;

	return e->qp->srq ? ibv_post_srq_recv(e->qp->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad);
}

void receive_into(uint64_t id, struct ibv_sge *list, int entries)
{
	equal("ibv_post_recv()", try_receive(&B, id, list, entries), 0);
}

void receive(uint64_t id, uint32_t length)
{
	receive_into(id, SGE(B.mr, 0, length), 1);
}

/* ---- Completions and events ---- */

bool next_completion(struct ibv_cq *cq, struct ibv_wc *wc, int ms)
{
	int64_t deadline = now_ms() + ms;

	for (;;) {
		bool last_try = now_ms() > deadline;
		int count = ibv_poll_cq(cq, 1, wc);

		if (count < 0)
			fail("expected ibv_poll_cq() >= 0, got %d", count);
		if (count || last_try)
			return count;
		usleep(50);
	}
}

static const char *side(struct ibv_cq *cq)
{
	return cq == A.send_cq || cq == B.send_cq ? "send" : "receive";
}

struct ibv_wc any_completion(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;

	if (!next_completion(cq, &wc, config.wait_ms))
		fail("expected %s %" PRIu64 " to complete, got nothing", side(cq), id);
	if (wc.wr_id != id)
		fail("expected %s %" PRIu64 " to complete, got %" PRIu64 " with '%s'", side(cq), id,
		     wc.wr_id, ibv_wc_status_str(wc.status));
	return wc;
}

struct ibv_wc completes(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = any_completion(cq, id);

	if (wc.status != status)
		fail("expected %s %" PRIu64 " to end with '%s', got '%s'", side(cq), id,
		     ibv_wc_status_str(status), ibv_wc_status_str(wc.status));
	return wc;
}

void spin_for_completion(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		continue;
	equal("ibv_poll_cq()", count, 1);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, id);
}

struct ibv_wc sent(uint64_t id)
{
	return completes(A.send_cq, id, IBV_WC_SUCCESS);
}

struct ibv_wc received(uint64_t id)
{
	return completes(B.recv_cq, id, IBV_WC_SUCCESS);
}

void expect_vendor_error(struct ibv_wc wc, uint32_t expected)
{
	if (is_broadcom())
		EQUAL(wc.vendor_err, expected);
}

void expect_no_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	if (next_completion(cq, &wc, QUIET_MS))
		fail("expected no %s completion, got %" PRIu64 " with '%s'", side(cq), wc.wr_id,
		     ibv_wc_status_str(wc.status));
}

struct ibv_wc run(struct ibv_send_wr wr)
{
	post(wr);
	return sent(wr.wr_id);
}

void run_failing(struct ibv_send_wr wr, enum ibv_wc_status status)
{
	post(wr);
	EQUAL(completes(A.send_cq, wr.wr_id, status).qp_num, A.qp->qp_num);
	expect_state(&A, IBV_QPS_ERR);
}

void exchange(uint64_t id, int flags)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND, id, SGE(A.mr, 0, 64));

	wr.send_flags |= flags;
	receive(id, PAGE);
	run(wr);
	received(id);
}

bool readable(int fd, int ms)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, ms) > 0;
}

struct ibv_async_event expect_event(enum ibv_event_type type)
{
	const char *other = "nothing";
	struct ibv_async_event event;

	while (readable(context->async_fd, WAIT_MS)) {
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
		if (event.event_type == type)
			return event;
		other = ibv_event_type_str(event.event_type);
	}
	fail("expected the event '%s', got %s", ibv_event_type_str(type), other);
}

void expect_no_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	while (readable(context->async_fd, QUIET_MS)) {
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
		if (event.event_type == type)
			fail("expected no event, got '%s'", ibv_event_type_str(type));
	}
}

void expect_notification(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	if (!readable(config.channel->fd, WAIT_MS))
		fail("expected a CQ notification, got none");
	OK(ibv_get_cq_event(config.channel, &cq, &cq_context));
	ibv_ack_cq_events(cq, 1);
	EQUAL(cq == B.recv_cq && cq_context == &B, true);
}

void expect_no_notification(void)
{
	if (readable(config.channel->fd, QUIET_MS))
		fail("expected no CQ notification, got one");
}
