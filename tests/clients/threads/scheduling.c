/* The device works beside a thread that has a core to itself. */
#include "harness.h"

#include <dirent.h>

static int count_others(void (*check)(pid_t thread))
{
	DIR *tasks = MADE(opendir("/proc/self/task"));
	int count = 0;

	for (struct dirent *task; (task = readdir(tasks));)
		if (atoi(task->d_name) && atoi(task->d_name) != gettid())
			check(atoi(task->d_name)), count++;
	closedir(tasks);
	return count;
}

static cpu_set_t at_start;

static void is_as_the_process_started(pid_t thread)
{
	cpu_set_t cores;

	OK(sched_getaffinity(thread, sizeof(cores), &cores));
	EQUAL(CPU_EQUAL(&cores, &at_start), true);
	EQUAL(sched_getscheduler(thread), SCHED_OTHER);
}

static void pin_this_thread(void)
{
	cpu_set_t one;

	OK(sched_getaffinity(0, sizeof(at_start), &at_start));
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	OK(sched_setaffinity(0, sizeof(one), &one));
}

CASE(our_thread_has_the_cores_of_the_process)
{
	pin_this_thread();
	open_device();
	EQUAL(count_others(is_as_the_process_started), 1);
}

static void write_the_flag(int socket)
{
	open_requester(socket);
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, 8)));
}

CASE(a_real_time_target_that_spins)
{
	struct process peer = spawn(write_the_flag);

	pin_this_thread();
	OK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
	open_device();
	EQUAL(count_others(is_as_the_process_started), 1);
	open_responder(peer.socket);
	for (int64_t deadline = now_ms() + WAIT_MS; ((volatile uint8_t *)B.buf)[7] == BLANK;)
		if (now_ms() > deadline)
			fail("expected the WRITE to land, got nothing");
	expect_exit(peer);
}
