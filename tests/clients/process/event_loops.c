/* A thread that waits for completion events runs the device, and its calls behave as on Linux. */
#include "harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <sys/epoll.h>

enum { BYTES = 200, ROUNDS = 40 };

/* What the peer is told to do, after a pause in which this process falls asleep. */
enum order { LEAVE, SEND, WRITE, SIGNAL };

static struct process peer;
static int epoll;

static void obey(int socket)
{
	open_requester(socket);
	for (enum order order; (order = hear(socket));) {
		usleep(3000);
		if (order == SIGNAL)
			OK(kill(getppid(), SIGUSR1));
		else
			run(request(order == SEND ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, BYTES)));
		if (order == WRITE)
			tell(socket, 0);
	}
}

/* Each of these returns 1 if the channel is readable. */
static int by_epoll_wait(int ms)
{
	return epoll_wait(epoll, &(struct epoll_event){}, 1, ms);
}

static int by_epoll_pwait(int ms)
{
	return epoll_pwait(epoll, &(struct epoll_event){}, 1, ms, NULL);
}

static int by_poll(int ms)
{
	struct pollfd list[] = { { -1, POLLIN }, { config.channel->fd, POLLIN }, { config.channel->fd, POLLOUT } };
	int count = poll(list, COUNT(list), ms);

	EQUAL(list[1].revents, count > 0 ? POLLIN : 0);
	return count;
}

static int by_ppoll(int ms)
{
	struct timespec time = { ms / 1000, ms % 1000 * 1000000 };

	return ppoll(&(struct pollfd){ config.channel->fd, POLLIN }, 1, ms < 0 ? NULL : &time, NULL);
}

static int by_get_cq_event(int ms)
{
	return 1;
}

static int (*const waits[])(int) = { by_epoll_wait, by_epoll_pwait, by_poll, by_ppoll };

static void take_event(void)
{
	struct ibv_cq *cq;
	void *unused;

	OK(ibv_get_cq_event(config.channel, &cq, &unused));
	ibv_ack_cq_events(cq, 1);
}

static void take_message(int (*wait)(int))
{
	receive(1, BYTES);
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	tell(peer.socket, SEND);
	EQUAL(wait(-1), 1);
	take_event();
	EQUAL(received(1).byte_len, BYTES);
}

static void start(void)
{
	peer = spawn(obey);
	open_device();
	config.channel = MADE(ibv_create_comp_channel(context));
	create_end(&B, NULL, config.channel);
	connect_over(peer.socket, &B);
	epoll = epoll_create1(0);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, config.channel->fd, &(struct epoll_event){ EPOLLIN }));
	take_message(by_epoll_wait);
}

static void finish(void)
{
	tell(peer.socket, LEAVE);
	expect_exit(peer);
}

/* The peer's WRITE completes while this thread makes no call to the device. */
static void expect_service(void)
{
	tell(peer.socket, WRITE);
	hear(peer.socket);
	expect_pattern(B.buf, 0, BYTES);
}

/* How often the other threads of this process have gone to sleep. */
static long sleeps_of_others(void)
{
	struct rusage all, own;

	OK(getrusage(RUSAGE_SELF, &all));
	OK(getrusage(RUSAGE_THREAD, &own));
	return all.ru_nvcsw - own.ru_nvcsw;
}

/* Through the progress thread, every message would count. A busy machine makes some count. */
static void expect_direct_wakeups(int (*wait)(int))
{
	for (int attempt = 0; attempt < 10; attempt++) {
		long before = sleeps_of_others();

		for (int round = 0; round < ROUNDS; round++)
			take_message(wait);
		if (sleeps_of_others() - before < ROUNDS / 2)
			return;
	}
	fail("most messages woke another thread");
}

CASE(a_message_wakes_the_waiting_thread_alone)
{
	start();
	for (size_t at = 0; at < COUNT(waits); at++)
		expect_direct_wakeups(waits[at]);
	expect_direct_wakeups(by_get_cq_event);
	finish();
}

static int by_get_cq_event_alone(int ms)
{
	struct ibv_cq *cq;
	void *unused;

	if (ibv_get_cq_event(config.channel, &cq, &unused))
		return 0;
	ibv_ack_cq_events(cq, 1);
	return 1;
}

/* Whether `look` sees a message's event at once, just after waits that have begun polling mode. */
static bool sees_at_once(int (*look)(int))
{
	bool is_seen = false;

	for (int round = ROUNDS; round >= 0; round--) {
		receive(1, BYTES);
		OK(ibv_req_notify_cq(B.recv_cq, 0));
		post(request(IBV_WR_SEND, 1, SGE(A.mr, 0, BYTES)));
		is_seen = round == 0 && look(0) == 1;
		if (!is_seen || look != by_get_cq_event_alone) {
			EQUAL(by_epoll_wait(WAIT_MS), 1);
			take_event();
		}
		received(1);
		sent(1);
	}
	return is_seen;
}

CASE(calls_that_do_not_block_run_the_device)
{
	channel_pair();
	OK(fcntl(config.channel->fd, F_SETFL, O_NONBLOCK));
	epoll = epoll_create1(0);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, config.channel->fd, &(struct epoll_event){ EPOLLIN }));
	for (size_t at = 0; at <= COUNT(waits); at++) {
		int seen = 0;

		for (int attempt = 0; attempt < 20; attempt++)
			seen += sees_at_once(at < COUNT(waits) ? waits[at] : by_get_cq_event_alone);
		EQUAL(seen > 5, true);
	}
}

CASE(a_wait_lasts_for_its_timeout_though_a_write_arrives)
{
	start();
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	for (size_t at = 0; at < COUNT(waits); at++) {
		int64_t before = now_ms();

		memset(B.buf, BLANK, BYTES);
		tell(peer.socket, WRITE);
		errno = ENOTTY;
		EQUAL(waits[at](30), 0);
		EQUAL(errno, ENOTTY);
		EQUAL(now_ms() - before >= 30, true);
		hear(peer.socket);
		expect_pattern(B.buf, 0, BYTES);
	}
	finish();
}

CASE(other_descriptors_end_a_wait_and_errors_are_the_kernels)
{
	struct pollfd list[2];

	start();
	list[0] = (struct pollfd){ config.channel->fd, POLLIN };
	list[1] = (struct pollfd){ peer.socket, POLLIN };
	tell(peer.socket, WRITE);
	EQUAL(poll(list, 2, -1), 1);
	EQUAL(list[1].revents, POLLIN);
	hear(peer.socket);
	list[1].fd = dup(epoll);
	OK(close(list[1].fd));
	EQUAL(poll(list, 2, -1), 1);
	EQUAL(list[1].revents, POLLNVAL);
	EQUAL(epoll_wait(list[1].fd, &(struct epoll_event){}, 1, -1) ? errno : 0, EBADF);
	EQUAL(epoll_wait(peer.socket, &(struct epoll_event){}, 1, -1) ? errno : 0, EINVAL);
	EQUAL(ppoll(list, 1, &(struct timespec){ 0, -1 }, NULL) ? errno : 0, EINVAL);
	finish();
}

static sigjmp_buf escape;
static volatile sig_atomic_t jumps, handled;

static void on_signal(int number)
{
	expect_service();
	handled++;
	if (jumps)
		siglongjmp(escape, 1);
}

/* The signal may come before the call on a busy machine, so the call is repeated. */
static void expect_eintr(int (*wait)(int))
{
	for (;;) {
		int before = handled;

		tell(peer.socket, SIGNAL);
		int count = wait(1000);

		if (count != 0)
			return equal("the wait", count == -1 && errno == EINTR && handled > before, true);
	}
}

CASE(the_device_works_during_a_signal_handler_and_after_a_jump_out_of_it)
{
	start();
	signal(SIGUSR1, on_signal);
	for (size_t at = 0; at < COUNT(waits); at++)
		expect_eintr(waits[at]);
	jumps = true;
	if (!sigsetjmp(escape, true))
		expect_eintr(by_epoll_wait);
	expect_service();
	take_message(by_epoll_wait);
	take_message(by_epoll_wait);
	finish();
}

static void jump(int number)
{
	siglongjmp(escape, 1);
}

static int open_descriptors(void)
{
	int found = 0;
	DIR *folder = MADE(opendir("/proc/self/fdinfo"));

	while (readdir(folder))
		found++;
	closedir(folder);
	return found;
}

CASE(jumps_out_of_waits_leak_nothing)
{
	static int round, before;

	start();
	signal(SIGALRM, jump);
	for (round = 0; round < 40; round++) {
		take_message(by_epoll_wait);
		if (round == 5)
			before = open_descriptors();
		if (!sigsetjmp(escape, true)) {
			ualarm(2000, 0);
			round % 2 ? take_event() : (void)waits[round / 2 % COUNT(waits)](-1);
			fail("the wait has ended");
		}
	}
	EQUAL(open_descriptors(), before);
	expect_direct_wakeups(by_epoll_wait);
	finish();
}

static void poll_briefly(int number)
{
	handled += poll(&(struct pollfd){ epoll, POLLIN }, 1, 1) == 0;
}

CASE(a_handler_may_poll_whatever_it_has_interrupted)
{
	start();
	signal(SIGALRM, poll_briefly);
	ualarm(1500, 1500);
	while (handled < 200) {
		EQUAL(ibv_poll_cq(B.recv_cq, 1, &(struct ibv_wc){}), 0);
		free(malloc(5000));
	}
	ualarm(0, 0);
	take_message(by_epoll_wait);
	finish();
}

static void send_ignored_signals(int socket)
{
	for (; !readable(socket, 0); usleep(20))
		OK(kill(getppid(), SIGWINCH));
}

CASE(an_ignored_signal_ends_no_wait)
{
	struct process sender = spawn(send_ignored_signals);

	signal(SIGUSR1, on_signal);
	start();
	for (int round = 0; round < 200; round++)
		EQUAL(waits[round % COUNT(waits)](2), 0);
	tell(sender.socket, 0);
	expect_exit(sender);
	finish();
}

static void stop_and_continue(int socket)
{
	hear(socket);
	usleep(20000);
	OK(kill(getppid(), SIGSTOP));
	usleep(5000);
	OK(kill(getppid(), SIGCONT));
	tell(socket, 0);
}

CASE(poll_goes_on_after_a_stop)
{
	start();
	for (int has_handler = 0; has_handler < 2; has_handler++) {
		struct process stopper = spawn(stop_and_continue);

		signal(SIGUSR1, has_handler ? on_signal : SIG_DFL);
		tell(stopper.socket, 0);
		EQUAL(poll(&(struct pollfd){ stopper.socket, POLLIN }, 1, -1), 1);
		expect_exit(stopper);
	}
	finish();
}

CASE(a_mask_applies_during_the_wait_only)
{
	sigset_t blocked, open;

	start();
	signal(SIGUSR1, on_signal);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGUSR1);
	OK(sigprocmask(SIG_BLOCK, &blocked, &open));
	OK(raise(SIGUSR1));
	EQUAL(by_epoll_wait(10), 0);
	EQUAL(handled, 0);
	EQUAL(epoll_pwait(epoll, &(struct epoll_event){}, 1, -1, &open) ? errno : 0, EINTR);
	EQUAL(handled, 1);
	OK(sigprocmask(SIG_SETMASK, NULL, &blocked));
	EQUAL(sigismember(&blocked, SIGUSR1) && !sigismember(&blocked, SIGUSR2), true);
	finish();
}

static atomic_bool has_taken;

static void *wait_for_ever(void *unused)
{
	take_message(by_epoll_wait);
	has_taken = true;
	by_epoll_wait(-1);
	fail("the wait has ended");
}

CASE(a_waiting_thread_can_be_cancelled)
{
	void *result;

	start();
	pthread_t thread = start_thread(wait_for_ever, NULL);

	while (!has_taken)
		usleep(1000);
	await_sleep(thread);
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, &result));
	EQUAL(result == PTHREAD_CANCELED, true);
	expect_service();
	take_message(by_poll);
	finish();
}

static void *wait_on_ready_descriptor(void *unused)
{
	take_message(by_epoll_wait);
	for (has_taken = true;;)
		poll(&(struct pollfd){ peer.socket, POLLOUT }, 1, -1);
}

CASE(a_wait_that_never_sleeps_is_a_cancellation_point)
{
	void *result;

	start();
	pthread_t thread = start_thread(wait_on_ready_descriptor, NULL);

	while (!has_taken)
		usleep(1000);
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, &result));
	EQUAL(result == PTHREAD_CANCELED, true);
	finish();
}

static void wait_in_child(int socket)
{
	tell(socket, 0);
	EQUAL(poll(&(struct pollfd){ socket, POLLIN }, 1, -1), 1);
	hear(socket);
}

CASE(a_waiting_child_takes_none_of_its_parents_wakeups)
{
	start();
	take_message(by_epoll_wait);
	struct process child = spawn(wait_in_child);

	hear(child.socket);
	expect_service();
	take_message(by_epoll_wait);
	tell(child.socket, 0);
	expect_exit(child);
	finish();
}

CASE(event_descriptors_are_never_writable)
{
	channel_pair();
	struct rdma_event_channel *cm = MADE(rdma_create_event_channel());
	struct pollfd list[] = { { config.channel->fd, POLLOUT }, { context->async_fd, POLLOUT }, { cm->fd, POLLOUT } };

	EQUAL(poll(list, COUNT(list), 0), 0);
}

CASE(each_event_is_an_edge_however_many_are_unread)
{
	struct epoll_event event = { EPOLLIN | EPOLLET };

	channel_pair();
	epoll = epoll_create1(0);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, config.channel->fd, &event));
	for (int round = 0; round < 1000; round++) {
		OK(ibv_req_notify_cq(B.recv_cq, 0));
		exchange(round, 0);
		EQUAL(by_epoll_wait(WAIT_MS), 1);
		EQUAL(by_epoll_wait(0), 0);
	}
	for (int round = 0; round < 1000; round++)
		take_event();
	EQUAL(readable(config.channel->fd, 0), false);
}
