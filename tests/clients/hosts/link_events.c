/*
 * Prints what a program sees as its interface changes and its peer dies, on any RoCE device.
 *
 *   link_events ADDRESS               accepts connections, and waits to be killed
 *   link_events ADDRESS PEER STEP...  takes each step, and prints it with the events that follow
 *
 * A step is a count of events to wait for, a space, and one of these:
 *
 *   connect, disconnect   on the connection to PEER
 *   probe                 shows the port and the GID, and tries to bind and to resolve PEER
 *   anything else         a shell command
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { EVENT_TIMEOUT_MS = 30000, RESOLVE_TIMEOUT_MS = 500 };

static struct rdma_event_channel *channel;
static struct sockaddr *own, *peer;
/* The first keeps the device open, and would get any event of the address. */
static struct rdma_cm_id *bound, *connection;

static struct sockaddr *address(const char *host, const char *port)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;

	CHECK(!getaddrinfo(host, port, &hints, &found));
	return found->ai_addr;
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };

	CHECK(!rdma_create_qp(id, NULL, &attr));
}

static void serve(struct sockaddr *at)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_bind_addr(bound, at) && !rdma_listen(bound, 0));
	puts("listening");
	while (!rdma_get_cm_event(channel, &event)) {
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			create_qp(event->id);
			CHECK(!rdma_accept(event->id, NULL));
		}
		puts(rdma_event_str(event->event));
		rdma_ack_cm_event(event);
	}
}

/* These ids have no channel, so each call waits for its event and fails with that status. */
static void try_resolving(const char *what, struct sockaddr *from)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	if (from && rdma_bind_addr(id, from))
		printf("  %s: bind: %s\n", what, strerror(errno));
	else if (rdma_resolve_addr(id, NULL, peer, RESOLVE_TIMEOUT_MS))
		printf("  %s: %s: %s\n", what, id->event ? "ADDR_ERROR" : "resolve", strerror(errno));
	else
		printf("  %s: resolved\n", what);
	rdma_destroy_id(id);
}

static void probe(void)
{
	static const char *const states[] = { "NOP", "DOWN", "INIT", "ARMED", "ACTIVE" };
	struct ibv_port_attr port;
	union ibv_gid gid;
	int has_gid = 0;

	CHECK(!ibv_query_port(bound->verbs, 1, &port));
	for (int index = 0; index < port.gid_tbl_len && index < 8; index++)
		has_gid |= !ibv_query_gid(bound->verbs, 1, index, &gid) &&
			   !memcmp(&gid, &bound->route.addr.addr.ibaddr.sgid, sizeof(gid));
	printf("  port %s, GID %s\n", states[port.state], has_gid ? "present" : "absent");
	try_resolving("unbound", NULL);
	try_resolving("bound", own);
}

/* Prints the next event, if one comes in time. Returns how many lines it has printed. */
static int show_event(int timeout_ms)
{
	static enum ibv_event_type last;
	struct pollfd ready[] = { { bound->verbs->async_fd, POLLIN }, { channel->fd, POLLIN } };
	struct ibv_async_event async;
	struct rdma_cm_event *event;

	if (poll(ready, 2, timeout_ms) <= 0) {
		last = IBV_EVENT_CQ_ERR;
		return -1;
	}
	if (ready[0].revents) {
		CHECK(!ibv_get_async_event(bound->verbs, &async));
		ibv_ack_async_event(&async);
		/* Each GID has its own event, and Soft-RoCE reports twice that a port is active. */
		if (async.event_type == last)
			return 0;
		last = async.event_type;
		printf("  %s\n", ibv_event_type_str(last));
		return 1;
	}
	CHECK(!rdma_get_cm_event(channel, &event));
	printf("  %s %d\n", rdma_event_str(event->event), event->status);
	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
		CHECK(!rdma_resolve_route(connection, RESOLVE_TIMEOUT_MS));
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
		create_qp(connection);
		CHECK(!rdma_connect(connection, NULL));
	}
	rdma_ack_cm_event(event);
	return 1;
}

static void take_step(const char *step, int settle_ms)
{
	char *action;
	int expected = strtol(step, &action, 10), shown;

	puts(++action);
	if (!strcmp(action, "connect"))
		CHECK(!rdma_create_id(channel, &connection, NULL, RDMA_PS_TCP) &&
		      !rdma_resolve_addr(connection, NULL, peer, EVENT_TIMEOUT_MS));
	else if (!strcmp(action, "disconnect"))
		CHECK(!rdma_disconnect(connection));
	else if (!strcmp(action, "probe"))
		probe();
	else
		CHECK(!system(action));
	while ((shown = show_event(expected > 0 ? EVENT_TIMEOUT_MS : settle_ms)) >= 0)
		expected -= shown;
}

int main(int argc, char **argv)
{
	const char *settle_ms = getenv("SETTLE_MS");

	setlinebuf(stdout);
	CHECK(argc > 1 && (channel = rdma_create_event_channel()));
	CHECK(!rdma_create_id(channel, &bound, NULL, RDMA_PS_TCP));
	if (argc == 2) {
		serve(address(argv[1], "7471"));
		return 1;
	}
	own = address(argv[1], "0");
	peer = address(argv[2], "7471");
	CHECK(!rdma_bind_addr(bound, own));
	for (int at = 3; at < argc; at++)
		take_step(argv[at], settle_ms ? atoi(settle_ms) : 100);
	return 0;
}
