/*
 * What Linux's rdma_cm refuses, and the events that it gives, through librdmacm alone. The cases
 * run on the conformance suite's harness, and pass on Soft-RoCE too. No id has a QP, so the library
 * passes each call on.
 *
 * $ADDRESS and $OTHER_ADDRESS are two IPv4 addresses of the device, and $ADDRESS6 an IPv6 one.
 * $SETTLE_MS is how long an event that must not come would take.
 */
#ifndef CM_H
#define CM_H

#include "harness.h"
#include <fcntl.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

#define FAILS(call, error) equal(#call, (call) ? errno : 0, (error))

static inline const char *setting(const char *name, const char *otherwise)
{
	return getenv(name) ?: otherwise;
}

#define ADDRESS setting("ADDRESS", "127.0.0.1")
#define OTHER_ADDRESS setting("OTHER_ADDRESS", "127.0.0.2")
#define ADDRESS6 setting("ADDRESS6", "::1")

static inline struct sockaddr *at(const char *host, int port)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;

	OK(getaddrinfo(host, NULL, &hints, &found));
	((struct sockaddr_in *)found->ai_addr)->sin_port = htons(port);
	return found->ai_addr;
}

static inline int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

static inline struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());

	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	return channel;
}

/* An id on a channel of its own. */
static inline struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	OK(rdma_create_id(new_channel(), &id, NULL, space));
	return id;
}

static inline void destroy(struct rdma_cm_id *id)
{
	struct rdma_event_channel *channel = id->channel;

	OK(rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
}

/* Takes an id's next event, if that comes in time. A request's id gets a channel of its own. */
static inline bool take_event(struct rdma_cm_id *id, struct rdma_cm_event *copy, int ms)
{
	int64_t deadline = now_ms() + ms;
	struct rdma_cm_event *event;

	while (rdma_get_cm_event(id->channel, &event)) {
		EQUAL(errno, EAGAIN);
		if (now_ms() >= deadline)
			return false;
		readable(id->channel->fd, 5);
	}
	*copy = *event;
	OK(rdma_ack_cm_event(event));
	if (copy->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		OK(rdma_migrate_id(copy->id, new_channel()));
	return true;
}

static inline struct rdma_cm_event comes(struct rdma_cm_id *id, enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event event;

	if (!take_event(id, &event, WAIT_MS))
		fail("expected %s, got no event", rdma_event_str(type));
	if (event.event != type || event.status != status)
		fail("expected %s with status %d, got %s with %d", rdma_event_str(type), status,
		     rdma_event_str(event.event), event.status);
	return event;
}

static inline int set_switch(struct rdma_cm_id *id, int name, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

static inline int set_byte(struct rdma_cm_id *id, int name, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

/* Terms with this much private data, and a QP number that no other connection has. */
static inline struct rdma_conn_param *terms(uint8_t length)
{
	static const char data[256];
	static struct rdma_conn_param param = { .private_data = data };

	param.qp_num = (param.qp_num ?: (getpid() & 0xff) << 16) + 1;
	param.private_data_len = length;
	return &param;
}

static inline struct rdma_cm_id *listener_at(enum rdma_port_space space, const char *host)
{
	struct rdma_cm_id *id = new_id(space);

	OK(rdma_bind_addr(id, at(host, 0)));
	OK(rdma_listen(id, 0));
	return id;
}

static inline struct rdma_cm_id *resolve_address(struct rdma_cm_id *id, const char *host, int port)
{
	OK(rdma_resolve_addr(id, NULL, at(host, port), WAIT_MS));
	return comes(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0).id;
}

static inline struct rdma_cm_id *resolve_route(struct rdma_cm_id *id)
{
	OK(rdma_resolve_route(id, WAIT_MS));
	return comes(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0).id;
}

/* An id that is ready to connect. */
static inline struct rdma_cm_id *caller_of(struct rdma_cm_id *listener)
{
	return resolve_route(resolve_address(new_id(listener->ps), ADDRESS, port_of(listener)));
}

/* Connects, and gives the listener's new id. */
static inline struct rdma_cm_id *call(struct rdma_cm_id *caller, struct rdma_cm_id *listener)
{
	OK(rdma_connect(caller, terms(0)));
	return comes(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
}

static inline void accept_call(struct rdma_cm_id *active, struct rdma_cm_id *passive)
{
	OK(rdma_accept(passive, terms(0)));
	comes(active, active->ps == RDMA_PS_UDP ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
}

static inline void confirm(struct rdma_cm_id *active, struct rdma_cm_id *passive)
{
	OK(rdma_establish(active));
	comes(passive, RDMA_CM_EVENT_ESTABLISHED, 0);
}

#endif
