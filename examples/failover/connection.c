#include "connection.h"

#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>

/* 4.096 us * 2^14 is 67 ms. With the retry count, this sets how soon a dead rail is noticed. */
#define ACK_TIMEOUT 14

bool connection_open(struct connection *connection)
{
	struct rdma_cm_id *id = connection->id;
	uint8_t timeout = ACK_TIMEOUT;

	if (rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout))
		return false;
	connection->channel = ibv_create_comp_channel(id->verbs);
	if (!connection->channel)
		return false;
	connection->cq = ibv_create_cq(id->verbs, 32, NULL, connection->channel, 0);
	if (!connection->cq || ibv_req_notify_cq(connection->cq, 0))
		return false;

	struct ibv_qp_init_attr attributes = {
		.qp_type = IBV_QPT_RC,
		.send_cq = connection->cq,
		.recv_cq = connection->cq,
		.cap = { .max_send_wr = 16, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
	};
	if (rdma_create_qp(id, NULL, &attributes))
		return false;
	connection->mr = rdma_reg_msgs(id, &connection->buffers, sizeof connection->buffers);
	return connection->mr && connection_post_receive(connection);
}

void connection_close(struct connection *connection)
{
	if (!connection->id)
		return;
	if (connection->id->qp)
		rdma_destroy_qp(connection->id);
	if (connection->mr)
		ibv_dereg_mr(connection->mr);
	if (connection->cq)
		ibv_destroy_cq(connection->cq);
	if (connection->channel)
		ibv_destroy_comp_channel(connection->channel);
	rdma_destroy_id(connection->id);
	*connection = (struct connection){ 0 };
}

bool connection_post_receive(struct connection *connection)
{
	struct message *in = &connection->buffers.in;

	return !rdma_post_recv(connection->id, NULL, in, sizeof *in, connection->mr);
}

bool connection_send(struct connection *connection, size_t length)
{
	return !rdma_post_send(connection->id, NULL, &connection->buffers.out, length, connection->mr, 0);
}

bool connection_poll(struct connection *connection, struct ibv_wc *wc)
{
	/* A successful send means only that the peer's NIC has the message, so the reply is what counts. */
	while (connection->cq && ibv_poll_cq(connection->cq, 1, wc) == 1)
		if (wc->status != IBV_WC_SUCCESS || wc->opcode == IBV_WC_RECV)
			return true;
	return false;
}

struct rdma_event_channel *open_events(void)
{
	struct rdma_event_channel *events = rdma_create_event_channel();

	if (!events || fcntl(events->fd, F_SETFL, O_NONBLOCK))
		err(1, "cannot open an rdma_cm channel");
	return events;
}

void wait_for_work(struct rdma_event_channel *events, struct connection *connections, int timeout_ms)
{
	struct pollfd watched[MAX_RAILS + 1] = { [MAX_RAILS] = { .fd = events->fd, .events = POLLIN } };

	for (int rail = 0; rail < MAX_RAILS; rail++) {
		struct ibv_comp_channel *channel = connections[rail].channel;

		watched[rail] = (struct pollfd){ .fd = channel ? channel->fd : -1, .events = POLLIN };
	}
	poll(watched, MAX_RAILS + 1, timeout_ms);
	for (int rail = 0; rail < MAX_RAILS; rail++) {
		struct ibv_cq *cq;
		void *context;

		if (watched[rail].revents && !ibv_get_cq_event(connections[rail].channel, &cq, &context)) {
			ibv_ack_cq_events(cq, 1);
			ibv_req_notify_cq(cq, 0);
		}
	}
}
