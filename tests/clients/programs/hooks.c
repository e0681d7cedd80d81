/* Checks that the device files behave as files do, through each of libc's ways to them. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define NIC "/sys/class/infiniband/bnxt_re0"
#define CM "/dev/infiniband/rdma_cm"

static int is_cm(int fd)
{
	struct stat status;
	return fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) && status.st_rdev == makedev(10, 58);
}

static void paths(void)
{
	char text[PATH_MAX];
	struct stat status;
	struct statx extended;
	struct dirent **names;

	assert(stat(CM, &status) == 0 && S_ISCHR(status.st_mode));
	assert(fstatat(AT_FDCWD, CM, &status, 0) == 0 && S_ISCHR(status.st_mode));
	assert(statx(AT_FDCWD, CM, 0, STATX_TYPE, &extended) == 0 && S_ISCHR(extended.stx_mode));
	assert(lstat(NIC, &status) == 0 && S_ISLNK(status.st_mode));
	assert(access(CM, R_OK | W_OK) == 0);
	assert(open("/dev/infiniband/uverbs1", O_RDWR) == -1 && errno == ENOENT);
	assert(open(NIC "/node_desc", O_WRONLY) == -1 && errno == EACCES);
	assert(scandir(NIC "/device/net", &names, NULL, alphasort) == 3);
	assert(strcmp(names[2]->d_name, "lo") == 0);
	assert(readlink(NIC "/device/driver", text, sizeof(text)) > 0);

	assert(realpath(NIC "/device", text) && strncmp(text, "/sys/devices/pci", 16) == 0);
	assert(strcmp(realpath(NIC "/device", NULL), text) == 0);
	FILE *vendor = fopen(strcat(text, "/vendor"), "r");
	assert(vendor && fgets(text, sizeof(text), vendor) && strcmp(text, "0x14e4\n") == 0);
}

static void copies(void)
{
	int fd = open(CM, O_RDWR | O_NONBLOCK), ends[2];
	assert(is_cm(fd) && fcntl(fd, F_GETFL) & O_NONBLOCK);
	int copy[] = { dup(fd), dup2(fd, 100), dup3(fd, 101, O_CLOEXEC), fcntl(fd, F_DUPFD, 200) };
	assert(close(fd) == 0 && !is_cm(fd));
	for (int i = 0; i < 4; i++)
		assert(is_cm(copy[i]) && write(copy[i], "x", 1) == -1 && errno == EINVAL);

	/* What a child closes stays open here, even when it shares our memory. */
	for (int shares = 0; shares < 2; shares++) {
		int status;
		pid_t child = shares ? vfork() : fork();
		if (child == 0)
			_exit(close(100));
		assert(waitpid(child, &status, 0) == child && status == 0 && is_cm(100));
	}

	/* A number that is reused is an ordinary one, however it was closed. */
	assert(pipe(ends) == 0 && dup2(ends[1], 100) == 100 && write(100, "x", 1) == 1);
	assert(close_range(200, 200, 0) == 0 && syscall(SYS_dup3, ends[1], 200, 0) == 200);
	assert(write(200, "x", 1) == 1 && !is_cm(200) && is_cm(101));
}

static void *read_for_ever(void *fd)
{
	char byte;
	return (void *)read(*(int *)fd, &byte, 1);
}

static void cancellation(void)
{
	int ends[2];
	pthread_t thread;
	void *result;

	assert(pipe(ends) == 0 && pthread_create(&thread, NULL, read_for_ever, ends) == 0);
	assert(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
	assert(result == PTHREAD_CANCELED);
}

int main(void)
{
	paths();
	copies();
	cancellation();
	assert(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE) >= 0);
	return 0;
}
