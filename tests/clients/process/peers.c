/* What peers and rdma_cm channels cost in descriptors. Run it with BNXT_RE_ENGINES=8. */
#include "harness.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

enum { LIMIT = 1024, ENGINES = 8, PEERS = 24, CACHED_WAKERS = 128 };

/* Counts the descriptors whose link starts with `kind`. libc would hide the library's own. */
static int descriptors(const char *kind)
{
	int count = 0;

	for (int fd = 0; fd < LIMIT; fd++) {
		char path[32], target[64] = "";

		snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
		count += syscall(SYS_readlinkat, AT_FDCWD, path, target, sizeof target - 1) > 0 &&
			 !strncmp(target, kind, strlen(kind));
	}
	return count;
}

/* Writes from each engine of this process to each of the other's. */
static void link_all_engines(int socket, bool is_server)
{
	static struct end workers[ENGINES];

	/* A QP with CQs of its own goes to the least busy engine, and its siblings follow it. */
	for (int at = 0; at < ENGINES && !workers[at].qp; at++)
		create_end(&workers[at], NULL, NULL);
	for (int pair = 0; pair < ENGINES * ENGINES; pair++) {
		A = sibling(&workers[is_server ? pair / ENGINES : pair % ENGINES]);
		connect_over(socket, &A);
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8));

		aim(&wr, A.peer.buffer + PAGE, A.peer.rkey);
		run(wr);
	}
	meet(socket);
}

static void client(int socket)
{
	open_device();
	link_all_engines(socket, false);
	meet(socket);
}

CASE(a_peer_costs_two_sockets_whatever_the_number_of_engines)
{
	struct process peers[PEERS];

	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ LIMIT, LIMIT }));
	for (int at = 0; at < PEERS; at++)
		peers[at] = spawn(client);
	int wakers = descriptors("anon_inode:[eventfd]");

	open_device();
	EQUAL(descriptors("anon_inode:[eventfd]") - wakers, ENGINES);
	int before = descriptors(""), sockets = descriptors("socket:");

	for (int at = 0; at < PEERS; at++)
		link_all_engines(peers[at].socket, true);
	EQUAL(descriptors("socket:") - sockets, 2 * PEERS);
	/* Two more may be on their way in or out. */
	EQUAL(descriptors("") - before <= 3 * PEERS + CACHED_WAKERS + 2, true);
	for (int at = 0; at < PEERS; at++) {
		meet(peers[at].socket);
		expect_exit(peers[at]);
	}
	/* The sockets to the children have been closed too. */
	for (int64_t start = now_ms(); descriptors("") != before - PEERS; usleep(1000))
		EQUAL(now_ms() - start < WAIT_MS, true);
}

/* Gives the channel an event. */
static void resolve(struct rdma_event_channel *channel)
{
	struct sockaddr_in to = { AF_INET, htons(7000), { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;

	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, 1000));
}

CASE(each_channel_costs_one_descriptor)
{
	open_device();
	MADE(rdma_create_event_channel());
	int before = descriptors("");

	for (int round = 0; round < 50; round++) {
		MADE(rdma_create_event_channel());
		MADE(ibv_create_comp_channel(context));
	}
	EQUAL(descriptors("") - before, 100);
}

CASE(each_rdma_cm_event_is_an_edge)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct epoll_event event = { EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0);

	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &event));
	for (int round = 0; round < 3; round++) {
		resolve(channel);
		EQUAL(epoll_wait(epoll, &event, 1, WAIT_MS), 1);
		EQUAL(epoll_wait(epoll, &event, 1, 0), 0);
	}
}

CASE(a_duplicate_of_an_rdma_cm_channel_outlives_the_original)
{
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	int original = channel->fd;

	channel->fd = dup(original);
	OK(close(original));
	struct rdma_event_channel *other = MADE(rdma_create_event_channel());

	EQUAL(other->fd, original);
	resolve(channel);
	EQUAL(readable(channel->fd, WAIT_MS), true);
	EQUAL(readable(other->fd, 0), false);
}
