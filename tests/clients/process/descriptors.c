/* A program closes or replaces every descriptor that it does not know of. A card has none. */
#include "traffic.h"

#include <dirent.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* The program knows every descriptor below this. */
static int unknown;
static int file, replaced[1024], replaced_count;

/* The test runner may have left some open. */
__attribute__((constructor)) static void start_with_three(void)
{
	closefrom(STDERR_FILENO + 1);
}

static int lowest_free(void)
{
	int fd = dup(STDERR_FILENO);

	OK(close(fd));
	return fd;
}

static void survives(void (*sweep)(void))
{
	struct process old = spawn(verbs_peer), new = spawn(verbs_peer), caller = spawn(cm_peer);
	struct stat status;

	file = memfd_create("the program's", 0);
	rdma_free_devices(MADE(rdma_get_devices(NULL)));
	befriend(old);
	unknown = lowest_free();
	/* Ours are where a program that counts upwards does not come. */
	EQUAL(unknown < 32, true);
	sweep();
	use_old_peer(old);
	use_verbs_peer(new);
	use_cm_peer(caller);
	OK(ibv_close_device(context));
	while (replaced_count--) {
		OK(fstat(replaced[replaced_count], &status));
		equal("the size of the program's file", status.st_size, 0);
	}
}

static void replace(int fd, int result)
{
	equal("a copy's number", result, fd);
	replaced[replaced_count++] = fd;
}

static void for_each_listed(void (*act)(int))
{
	DIR *folder = MADE(opendir("/proc/self/fd"));
	int seen = 0;

	for (struct dirent *entry; (entry = readdir(folder));)
		if (atoi(entry->d_name) >= unknown && atoi(entry->d_name) != dirfd(folder))
			act(atoi(entry->d_name)), seen++;
	OK(closedir(folder));
	equal("the program's descriptors in the list", seen, 2);
}

/* Two of the program's own, on either side of any of ours. */
static int strays[2];

static void open_strays(void)
{
	strays[0] = dup(file);
	strays[1] = dup2(file, getdtablesize() - 1);
}

static void expect_strays_closed(void)
{
	for (int i = 0; i < 2; i++)
		EQUAL(fcntl(strays[i], F_GETFD) < 0 ? errno : 0, EBADF);
}

#define CLOSING(name, statement)                                                                   \
	static void sweep_by_##name(void)                                                          \
	{                                                                                          \
		open_strays();                                                                     \
		statement;                                                                         \
		expect_strays_closed();                                                            \
	}                                                                                          \
	CASE(closing_by_##name)                                                                    \
	{                                                                                          \
		survives(sweep_by_##name);                                                         \
	}
#define EACH(fd) for (int fd = unknown, end = getdtablesize(); fd < end; fd++)

static void close_listed(int fd)
{
	OK(close(fd));
}

CLOSING(close, EACH(fd) EQUAL(close(fd) ? errno : 0, fd == strays[0] || fd == strays[1] ? 0 : EBADF))
CLOSING(probing, EACH(fd) if (fcntl(fd, F_GETFD) >= 0) OK(close(fd)))
CLOSING(closefrom, closefrom(unknown))
CLOSING(close_range, OK(close_range(unknown, ~0U, 0)))
CLOSING(syscall_close, EACH(fd) syscall(SYS_close, fd))
CLOSING(syscall_close_range, OK(syscall(SYS_close_range, unknown, ~0U, 0)))
CLOSING(listing, for_each_listed(close_listed))

static void replace_low_numbers(void)
{
	for (int fd = unknown; fd < 256; fd++)
		replace(fd, fd % 2 ? dup2(file, fd) : dup3(file, fd, O_CLOEXEC));
}

CASE(replacing_low_numbers)
{
	survives(replace_low_numbers);
}

static void replace_listed(int fd)
{
	replace(fd, dup2(file, fd));
}

static void replace_all_listed(void)
{
	open_strays();
	for_each_listed(replace_listed);
}

CASE(replacing_what_is_listed)
{
	survives(replace_all_listed);
}

/* No table has room for them all at once. */
static void replace_each_in_turn(void)
{
	int busy = 0;

	EACH(fd) {
		if (dup2(file, fd) == fd)
			OK(close(fd));
		else
			EQUAL(errno, EBUSY), busy++;
	}
	EQUAL(busy > 0 && busy < 100, true);
}

CASE(replacing_one_of_ours_is_refused)
{
	survives(replace_each_in_turn);
}

static atomic_bool is_over;

static void *close_until_over(void *unused)
{
	while (!is_over)
		for (int fd = unknown; fd < unknown + 4; fd++)
			EQUAL(close(fd) ? errno : 0, EBADF);
	return unused;
}

/* Each new descriptor of ours has one of those numbers for a moment. */
CASE(closing_while_peers_arrive)
{
	struct process peers[8];

	for (size_t i = 0; i < COUNT(peers); i++)
		peers[i] = spawn(verbs_peer);
	open_device();
	unknown = lowest_free();
	pthread_t closer = start_thread(close_until_over, NULL);

	for (size_t i = 0; i < COUNT(peers); i++)
		befriend(peers[i]);
	is_over = true;
	OK(pthread_join(closer, NULL));
}

/* That closes the listener, as on Linux, and nothing that a later channel needs. */
CASE(closing_a_channel_by_closefrom_frees_its_port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(7471) };
	struct rdma_cm_id *id;

	rdma_free_devices(MADE(rdma_get_devices(NULL)));
	for (int round = 0; round < 2; round++) {
		struct rdma_event_channel *channel = MADE(rdma_create_event_channel());

		OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		OK(rdma_bind_addr(id, (struct sockaddr *)&address));
		OK(rdma_listen(id, 1));
		closefrom(channel->fd);
	}
}

CASE(the_program_gets_the_lowest_numbers)
{
	int first = lowest_free();

	open_device();
	EQUAL(context->cmd_fd, first);
	EQUAL(context->async_fd, first + 1);
	EQUAL(((struct ibv_comp_channel *)MADE(ibv_create_comp_channel(context)))->fd, first + 2);
	EQUAL(((struct rdma_event_channel *)MADE(rdma_create_event_channel()))->fd < first + 8, true);
}
