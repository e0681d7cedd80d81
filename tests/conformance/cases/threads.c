/* Threads that wait while their objects are closed, and processes that end with their last thread. */
#include "harness.h"

#include <fcntl.h>
#include <poll.h>

struct waiter {
	int (*wait)(void);
	pthread_t thread;
	atomic_bool has_returned;
	int error;
};

static void *run_waiter(void *argument)
{
	struct waiter *waiter = argument;

	waiter->error = waiter->wait() ? errno : 0;
	waiter->has_returned = true;
	return NULL;
}

static void expect_asleep(struct waiter *waiter)
{
	await_sleep(waiter->thread);
	if (waiter->has_returned)
		fail("expected the waiter to sleep, got a return with errno %d", waiter->error);
}

static void start_waiter(struct waiter *waiter, int (*wait)(void))
{
	*waiter = (struct waiter){ .wait = wait };
	waiter->thread = start_thread(run_waiter, waiter);
	expect_asleep(waiter);
}

static void expect_return(struct waiter *waiter, int error)
{
	OK(pthread_join(waiter->thread, NULL));
	equal("the waiter's errno", waiter->error, error);
}

static void cancel(struct waiter *waiter)
{
	void *result;

	OK(pthread_cancel(waiter->thread));
	OK(pthread_join(waiter->thread, &result));
	EQUAL(result == PTHREAD_CANCELED, true);
}

static int get_async_event(void)
{
	struct ibv_async_event event;

	return ibv_get_async_event(context, &event);
}

static int get_cq_event(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	return ibv_get_cq_event(config.channel, &cq, &cq_context);
}

static int polled_fd;

static int poll_for_ever(void)
{
	return poll(&(struct pollfd){ polled_fd, POLLIN }, 1, -1);
}

static void open_channel(void)
{
	open_device();
	config.channel = MADE(ibv_create_comp_channel(context));
}

CASE(async_waiters_sleep_on_when_the_device_is_closed)
{
	struct waiter reader, poller;

	open_device();
	polled_fd = context->async_fd;
	start_waiter(&reader, get_async_event);
	start_waiter(&poller, poll_for_ever);
	OK(ibv_close_device(context));
	expect_asleep(&reader);
	cancel(&reader);
	expect_asleep(&poller);
	cancel(&poller);
}

CASE(channel_waiters_sleep_on_when_the_channel_is_destroyed)
{
	struct waiter reader, poller;

	open_channel();
	polled_fd = config.channel->fd;
	start_waiter(&poller, poll_for_ever);
	OK(ibv_destroy_comp_channel(config.channel));
	expect_asleep(&poller);
	cancel(&poller);

	open_channel();
	start_waiter(&reader, get_cq_event);
	OK(ibv_destroy_comp_channel(config.channel));
	expect_asleep(&reader);
	cancel(&reader);
}

CASE(channel_waiters_fail_when_the_device_is_closed)
{
	struct waiter waiters[2];

	/* It makes no queue, since one that maps the device's file keeps that open. */
	open_channel();
	for (size_t i = 0; i < COUNT(waiters); i++)
		start_waiter(&waiters[i], get_cq_event);
	OK(ibv_close_device(context));
	for (size_t i = 0; i < COUNT(waiters); i++)
		expect_return(&waiters[i], EIO);
	OK(fcntl(config.channel->fd, F_SETFL, O_NONBLOCK));
	EQUAL(get_cq_event(), -1);
	EQUAL(errno, EIO);
}

CASE(each_event_wakes_a_waiter)
{
	struct waiter waiters[3];

	channel_pair();
	for (size_t i = 0; i < COUNT(waiters); i++)
		start_waiter(&waiters[i], get_cq_event);
	for (size_t i = 0; i < COUNT(waiters); i++) {
		OK(ibv_req_notify_cq(B.recv_cq, 0));
		exchange(i, 0);
	}
	for (size_t i = 0; i < COUNT(waiters); i++)
		expect_return(&waiters[i], 0);
}

static pthread_t main_thread;
static int line;

static void close_and_tell(void)
{
	OK(ibv_close_device(context));
	/* A second call of exit() would end the process meanwhile. */
	usleep(QUIET_MS * 1000);
	tell(line, 7);
}

static void *outlive_main(void *unused)
{
	OK(pthread_join(main_thread, NULL));
	usleep(QUIET_MS * 1000); /* for the kernel to finish with it */
	context = NULL;
	rc_pair();
	exchange(1, 0);
	OK(atexit(close_and_tell));
	return unused;
}

static void leave_by_pthread_exit(int socket)
{
	main_thread = pthread_self();
	line = socket;
	open_device();
	start_thread(outlive_main, NULL);
	pthread_exit(NULL);
}

CASE(a_process_works_until_its_last_thread_ends)
{
	struct process peer = spawn(leave_by_pthread_exit);

	EQUAL(hear(peer.socket), 7);
	expect_exit(peer);
}
