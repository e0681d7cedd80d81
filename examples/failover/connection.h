/* One RC connection, made through rdma_cm, with one request or reply in flight at a time. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PORT "7471"
#define MAX_RAILS 8

/* A request carries the stream's bytes from `offset` on. A reply has no data, and its `offset` says
 * how many bytes the server has stored. Both hosts have the same byte order. */
struct message {
	uint64_t offset;
	char data[32 << 10];
};

#define HEADER offsetof(struct message, data)

struct connection {
	struct rdma_cm_id *id; /* NULL while it is closed */
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct {
		struct message in, out;
	} buffers;
};

/* Gives `id` its queues, and posts the first receive. */
bool connection_open(struct connection *connection);
void connection_close(struct connection *connection);
bool connection_post_receive(struct connection *connection);
bool connection_send(struct connection *connection, size_t length);

/* Gives the next message or failure, if there is one. */
bool connection_poll(struct connection *connection, struct ibv_wc *wc);

/* An event channel that does not block. */
struct rdma_event_channel *open_events(void);

/* Sleeps until there is an event or a completion. `connections` has MAX_RAILS entries. */
void wait_for_work(struct rdma_event_channel *events, struct connection *connections, int timeout_ms);
