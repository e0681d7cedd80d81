// Changes its root where a process that we start could disturb its own children.
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	assert(argc == 2);
	int is_unshared = !strcmp(argv[1], "unshared");
	if (is_unshared)
		assert(!unshare(CLONE_NEWPID));
	if (!strcmp(argv[1], "subreaper"))
		assert(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	assert(!chroot("/"));

	pid_t child = fork();
	if (!child)
		_exit(0);
	assert(child > 0 && wait(NULL) == child);
	assert(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);

	if (!is_unshared) {
		assert(!setuid(65534));
		struct ibv_device **devices = ibv_get_device_list(NULL);
		assert(devices && devices[0] && ibv_open_device(devices[0]));
	}
	return 0;
}
