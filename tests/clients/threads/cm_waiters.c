/* Threads that wait on an rdma_cm channel. */
#include "harness.h"

#include <poll.h>
#include <rdma/rdma_cma.h>

static struct rdma_event_channel *channel;
static atomic_int returns;

static void *get_event(void *unused)
{
	struct rdma_cm_event *event;
	int error = rdma_get_cm_event(channel, &event);

	returns++;
	OK(error);
	OK(rdma_ack_cm_event(event));
	return unused;
}

static void *poll_for_ever(void *unused)
{
	poll(&(struct pollfd){ channel->fd, POLLIN }, 1, -1);
	returns++;
	return unused;
}

static void sleeps_on(void *(*wait)(void *))
{
	void *result;

	channel = MADE(rdma_create_event_channel());
	pthread_t thread = start_thread(wait, NULL);

	await_sleep(thread);
	rdma_destroy_event_channel(channel);
	usleep(QUIET_MS * 1000);
	EQUAL(returns, 0);
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, &result));
	EQUAL(result == PTHREAD_CANCELED, true);
}

CASE(waiters_sleep_on_when_the_channel_is_destroyed)
{
	sleeps_on(get_event);
	sleeps_on(poll_for_ever);
}

CASE(each_event_wakes_a_waiter)
{
	struct sockaddr_in address = { AF_INET, htons(7471), { htonl(INADDR_LOOPBACK) } };
	pthread_t threads[3];
	struct rdma_cm_id *id;

	channel = MADE(rdma_create_event_channel());
	for (size_t i = 0; i < COUNT(threads); i++)
		await_sleep(threads[i] = start_thread(get_event, NULL));
	for (size_t i = 0; i < COUNT(threads); i++) {
		OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, WAIT_MS));
	}
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_join(threads[i], NULL));
}

static void leave_by_pthread_exit(int socket)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;

	OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(id, (struct sockaddr *)&address));
	pthread_exit(NULL);
}

CASE(the_connection_manager_keeps_no_process_alive)
{
	expect_exit(spawn(leave_by_pthread_exit));
}
