/* Appends a client's stream to a file. The file's size is all the state that a restart needs.
 *
 * usage: server FILE
 */
#include "connection.h"

#include <err.h>
#include <fcntl.h>
#include <unistd.h>

static struct connection rails[MAX_RAILS];
static int file;
static uint64_t stored;

/* Appends what the file lacks. A request is repeated if its reply was lost. */
static void store(const struct message *request, size_t length)
{
	uint64_t end = request->offset + length;

	if (request->offset > stored)
		errx(1, "the stream has a gap");
	while (stored < end) {
		ssize_t written = write(file, request->data + (stored - request->offset), end - stored);

		if (written < 0)
			err(1, "cannot write");
		stored += written;
	}
}

static bool serve(struct connection *rail, const struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS || wc->byte_len < HEADER)
		return false;
	store(&rail->buffers.in, wc->byte_len - HEADER);
	rail->buffers.out.offset = stored;
	return connection_post_receive(rail) && connection_send(rail, HEADER);
}

/* The client may have dropped a connection while it could not say so. A new one on that NIC replaces it. */
static struct connection *rail_of(struct ibv_context *nic)
{
	static struct ibv_context *nics[MAX_RAILS];

	for (int rail = 0; rail < MAX_RAILS; rail++)
		if (!nics[rail] || nics[rail] == nic) {
			nics[rail] = nic;
			return &rails[rail];
		}
	errx(1, "there are more than %d rails", MAX_RAILS);
}

static void handle(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_conn_param parameters = { .rnr_retry_count = 7 };
	struct connection *rail = id->context;

	if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
		rail = id->context = rail_of(id->verbs);
		connection_close(rail);
		rail->id = id;
		if (!connection_open(rail) || rdma_accept(id, &parameters))
			connection_close(rail);
	} else if (rail && type != RDMA_CM_EVENT_ESTABLISHED) {
		connection_close(rail);
	}
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *any;
	struct rdma_cm_id *listener;

	if (argc != 2)
		errx(2, "usage: server FILE");
	file = open(argv[1], O_WRONLY | O_CREAT | O_APPEND | O_DSYNC, 0666);
	if (file < 0)
		err(1, "%s", argv[1]);
	stored = lseek(file, 0, SEEK_END);

	struct rdma_event_channel *events = open_events();
	if (rdma_getaddrinfo("0.0.0.0", PORT, &hints, &any) ||
	    rdma_create_id(events, &listener, NULL, RDMA_PS_TCP) ||
	    rdma_bind_addr(listener, any->ai_src_addr) || rdma_listen(listener, MAX_RAILS))
		err(1, "cannot listen");

	for (;;) {
		struct rdma_cm_event *event;
		struct ibv_wc wc;

		wait_for_work(events, rails, -1);
		while (!rdma_get_cm_event(events, &event)) {
			struct rdma_cm_event copy = *event;

			rdma_ack_cm_event(event);
			handle(copy.id, copy.event);
		}
		for (struct connection *rail = rails; rail < rails + MAX_RAILS; rail++)
			while (connection_poll(rail, &wc))
				if (!serve(rail, &wc))
					connection_close(rail);
	}
}
