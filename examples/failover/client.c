/* Streams standard input to the server, using each working rail in turn, and reports their changes.
 *
 * usage: client ADDRESS...    with one of the server's addresses for each rail
 */
#include "connection.h"

#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* A host that has lost power says nothing, so every wait needs a limit. */
#define CONNECT_MS 1000
#define REPLY_MS 2000
#define RECONNECT_MS 100
#define NONE (-1)

static struct rdma_event_channel *events;
static struct connection connections[MAX_RAILS];
static struct {
	struct sockaddr *address;
	bool is_up;
	/* When to connect again, or to give up connecting or waiting for a reply. */
	int64_t deadline;
} rails[MAX_RAILS];
static int rail_count;

/* The request is kept until the server has stored it. `busy` is the rail that has it now. */
static struct message request;
static size_t length;
static int busy = NONE;

static int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

static void fail(int rail, const char *reason)
{
	if (rails[rail].is_up)
		printf("rail %d is down: %s\n", rail, reason);
	connection_close(&connections[rail]);
	rails[rail].is_up = false;
	rails[rail].deadline = now_ms() + RECONNECT_MS;
	if (busy == rail)
		busy = NONE;
}

/* rdma_cm picks the NIC that has a route to the address. */
static void start_connecting(int rail)
{
	struct connection *connection = &connections[rail];

	rails[rail].deadline = now_ms() + CONNECT_MS;
	if (rdma_create_id(events, &connection->id, connection, RDMA_PS_TCP) ||
	    rdma_resolve_addr(connection->id, NULL, rails[rail].address, CONNECT_MS))
		fail(rail, strerror(errno));
}

static void handle(struct connection *connection, enum rdma_cm_event_type type)
{
	struct rdma_conn_param parameters = { .retry_count = 3, .rnr_retry_count = 7 };
	int rail = connection - connections;

	switch (type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		if (rdma_resolve_route(connection->id, CONNECT_MS))
			fail(rail, strerror(errno));
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		if (!connection_open(connection) || rdma_connect(connection->id, &parameters))
			fail(rail, strerror(errno));
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		rails[rail].is_up = true;
		printf("rail %d is up on %s\n", rail, ibv_get_device_name(connection->id->verbs->device));
		break;
	default:
		fail(rail, rdma_event_str(type));
	}
}

static void complete(int rail, const struct ibv_wc *wc)
{
	struct connection *connection = &connections[rail];

	if (wc->status != IBV_WC_SUCCESS) {
		fail(rail, ibv_wc_status_str(wc->status));
		return;
	}
	if (connection->buffers.in.offset != request.offset + length)
		errx(1, "the server has another stream");
	request.offset += length;
	length = 0;
	busy = NONE;
	if (!connection_post_receive(connection))
		fail(rail, strerror(errno));
}

static void send_on_next_rail(void)
{
	static int rail;

	for (int tried = 0; tried < rail_count && busy == NONE; tried++) {
		rail = (rail + 1) % rail_count;
		if (!rails[rail].is_up)
			continue;
		busy = rail;
		rails[rail].deadline = now_ms() + REPLY_MS;
		memcpy(&connections[rail].buffers.out, &request, HEADER + length);
		if (!connection_send(&connections[rail], HEADER + length))
			fail(rail, strerror(errno));
	}
}

static void tend_rails(void)
{
	struct rdma_cm_event *event;
	struct ibv_wc wc;

	while (!rdma_get_cm_event(events, &event)) {
		struct rdma_cm_event copy = *event;

		rdma_ack_cm_event(event);
		handle(copy.id->context, copy.event);
	}
	for (int rail = 0; rail < rail_count; rail++) {
		while (connection_poll(&connections[rail], &wc))
			complete(rail, &wc);
		if (now_ms() < rails[rail].deadline)
			continue;
		if (!connections[rail].id)
			start_connecting(rail);
		else if (!rails[rail].is_up || busy == rail)
			fail(rail, "no reply");
	}
}

/* Returns false at the end of the input. */
static bool read_request(void)
{
	ssize_t count = read(STDIN_FILENO, request.data, sizeof request.data);

	if (count < 0)
		err(1, "cannot read");
	length = count;
	return count > 0;
}

int main(int argc, char **argv)
{
	rail_count = argc - 1;
	if (rail_count < 1 || rail_count > MAX_RAILS)
		errx(2, "usage: client ADDRESS..., with at most %d", MAX_RAILS);
	setlinebuf(stdout);
	events = open_events();
	for (int rail = 0; rail < rail_count; rail++) {
		struct rdma_addrinfo hints = { .ai_flags = RAI_NOROUTE, .ai_port_space = RDMA_PS_TCP }, *found;

		if (rdma_getaddrinfo(argv[rail + 1], PORT, &hints, &found))
			errx(1, "cannot resolve %s", argv[rail + 1]);
		rails[rail].address = found->ai_dst_addr;
	}

	while (length > 0 || read_request()) {
		send_on_next_rail();
		wait_for_work(events, connections, RECONNECT_MS);
		tend_rails();
	}
	printf("the server has stored %llu bytes\n", (unsigned long long)request.offset);
	for (int rail = 0; rail < rail_count; rail++)
		connection_close(&connections[rail]);
	return 0;
}
