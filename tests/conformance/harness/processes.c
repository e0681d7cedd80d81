/* Threads, and peers that exchange addresses over a socket pair. */
#include "private.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/socket.h>

pthread_t start_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;

	OK(pthread_create(&thread, NULL, body, argument));
	return thread;
}

void await_sleep(pthread_t thread)
{
	int64_t deadline = now_ms() + WAIT_MS;
	char path[64], state;
	clockid_t clock;

	if (pthread_getcpuclockid(thread, &clock))
		return;
	/* Linux makes the number of a thread's clock from the thread's own. */
	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", ~(clock >> 3));
	for (int in_a_row = 0; in_a_row < 10; usleep(5000)) {
		FILE *file = fopen(path, "r");

		if (!file)
			return;
		in_a_row = fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state == 'S' ? in_a_row + 1 : 0;
		fclose(file);
		if (now_ms() > deadline)
			fail("expected a thread to sleep, got one that runs");
	}
}

struct process spawn(void (*body)(int socket))
{
	pid_t parent = getpid();
	int sockets[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	pid_t pid = fork();

	EQUAL(pid >= 0, true);
	if (pid == 0) {
		die_with(parent);
		close(sockets[0]);
		speaker = "in the peer, ";
		context = NULL;
		body(sockets[1]);
		exit(EXIT_SUCCESS);
	}
	close(sockets[1]);
	return (struct process){ pid, sockets[0] };
}

static int wait_status(struct process process)
{
	int status;

	EQUAL(waitpid(process.pid, &status, 0), process.pid);
	close(process.socket);
	return status;
}

void expect_exit(struct process process)
{
	equal("the peer's wait status", wait_status(process), 0);
}

void expect_killed(struct process process)
{
	equal("the peer's wait status", wait_status(process), SIGKILL);
}

static void send_bytes(int socket, const void *bytes, size_t length)
{
	if (send(socket, bytes, length, MSG_NOSIGNAL) != (ssize_t)length)
		fail("expected the other process to listen, got %s", strerror(errno));
}

static void read_bytes(int socket, void *bytes, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t count = TEMP_FAILURE_RETRY(read(socket, (char *)bytes + done, length - done));

		if (count <= 0) {
			if (*speaker)
				_exit(EXIT_FAILURE); /* the case has ended, for a reason of its own */
			fail("expected word from the peer, got its exit");
		}
		done += count;
	}
}

void tell(int socket, uint64_t value)
{
	send_bytes(socket, &value, sizeof(value));
}

uint64_t hear(int socket)
{
	uint64_t value;

	read_bytes(socket, &value, sizeof(value));
	return value;
}

void meet(int socket)
{
	tell(socket, 0);
	hear(socket);
}

void connect_over(int socket, struct end *e)
{
	struct address own = address_of(e);

	send_bytes(socket, &own, sizeof(own));
	read_bytes(socket, &e->peer, sizeof(e->peer));
	advance(e, IBV_QPS_RTS);
	meet(socket);
}

void open_requester(int socket)
{
	open_device();
	create_end(&A, NULL, NULL);
	fill(A.buf, config.buffer);
	connect_over(socket, &A);
}

void open_responder(int socket)
{
	open_device();
	create_end(&B, NULL, NULL);
	connect_over(socket, &B);
}

static bool is_on_one_cpu;

void use_one_cpu(void)
{
	cpu_set_t set;
	int cpu = 0;

	OK(sched_getaffinity(0, sizeof(set), &set));
	while (!CPU_ISSET(cpu, &set))
		cpu++;
	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	OK(sched_setaffinity(0, sizeof(set), &set));
	is_on_one_cpu = true;
}

void confine_device_threads(void)
{
	cpu_set_t set;

	if (!is_on_one_cpu)
		return;
	DIR *threads = MADE(opendir("/proc/self/task"));

	OK(sched_getaffinity(0, sizeof(set), &set));
	for (struct dirent *thread; (thread = readdir(threads));)
		OK(sched_setaffinity(atoi(thread->d_name), sizeof(set), &set));
	closedir(threads);
}
