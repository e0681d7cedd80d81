/* A process that starts as root gives that up. On Linux anyone may open the device. */
#include "traffic.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/magic.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#define NIC "/sys/class/infiniband/bnxt_re0"

enum { NOBODY = 65534 };

static void leave_groups(void)
{
	EQUAL(geteuid(), 0);
	OK(setgroups(0, NULL));
	OK(setgid(NOBODY));
}

static void drop_root(void)
{
	leave_groups();
	OK(setuid(NOBODY));
}

static char *in_fabric(const char *name)
{
	char *path;

	EQUAL(asprintf(&path, "%s/%s", getenv("BNXT_RE_FABRIC"), name) > 0, true);
	return path;
}

static long read_number(const char *path)
{
	FILE *file = MADE(fopen(path, "r"));
	long number;

	EQUAL(fscanf(file, "%li", &number), 1);
	OK(fclose(file));
	return number;
}

static void expect_sysfs(void)
{
	char path[PATH_MAX];

	EQUAL(read_number(strcat(MADE(realpath(NIC "/device", path)), "/vendor")), 0x14e4);
	EQUAL(read_number(NIC "/ports/1/state"), IBV_PORT_ACTIVE);
	EQUAL(read_number(NIC "/ports/1/hw_counters/rx_send_req") >= 2, true);
}

/* The program has gained nothing but the device. */
static void expect_a_closed_fabric(void)
{
	struct stat status;

	OK(stat(getenv("BNXT_RE_FABRIC"), &status));
	EQUAL(status.st_mode & 07777, 0700);
	EQUAL(status.st_uid, 0);
	EQUAL(open(in_fabric("numbers"), O_RDONLY) < 0 ? errno : 0, EACCES);
}

static void works_after(void (*change)(void))
{
	struct process verbs = spawn(verbs_peer), cm = spawn(cm_peer);

	change();
	use_verbs_peer(verbs);
	use_cm_peer(cm);
	expect_sysfs();
	expect_a_closed_fabric();
	EQUAL(waitpid(-1, NULL, WNOHANG | __WALL) < 0 ? errno : 0, ECHILD);
}

#define BEFORE_OPENING(name, ...)                                                                  \
	static void by_##name(void)                                                                \
	{                                                                                          \
		leave_groups();                                                                    \
		OK(name(__VA_ARGS__));                                                             \
	}                                                                                          \
	CASE(name##_before_opening)                                                                \
	{                                                                                          \
		works_after(by_##name);                                                            \
	}

BEFORE_OPENING(setuid, NOBODY)
BEFORE_OPENING(seteuid, NOBODY)
BEFORE_OPENING(setreuid, NOBODY, NOBODY)
BEFORE_OPENING(setresuid, NOBODY, NOBODY, NOBODY)

static void reaches_old_and_new_peers_after(void (*change)(void))
{
	struct process old = spawn(verbs_peer), new = spawn(verbs_peer);
	struct process old_cm = spawn(cm_peer), new_cm = spawn(cm_peer);

	befriend(old);
	use_cm_peer(old_cm);
	expect_sysfs();
	change();
	use_old_peer(old);
	use_verbs_peer(new);
	use_cm_peer(new_cm);
}

CASE(setuid_after_opening)
{
	struct process later = spawn(verbs_peer);

	reaches_old_and_new_peers_after(drop_root);
	OK(ibv_close_device(context));
	context = NULL;
	use_verbs_peer(later);
	expect_sysfs();
	expect_a_closed_fabric();
}

static void enter_an_empty_root(void)
{
	char folder[] = "root-XXXXXX";

	OK(chroot(MADE(mkdtemp(folder))));
	OK(chdir("/"));
	drop_root();
}

CASE(chroot_after_opening)
{
	reaches_old_and_new_peers_after(enter_an_empty_root);
}

static void dropping_peer(int socket)
{
	drop_root();
	verbs_peer(socket);
}

CASE(a_worker_that_drops_root_reaches_its_parent)
{
	open_device();
	use_verbs_peer(spawn(dropping_peer));
}

CASE(children_of_a_process_that_has_dropped_root_stay_too)
{
	struct process other = spawn(dropping_peer);

	drop_root();
	closefrom(other.socket + 1);
	use_verbs_peer(other);
	use_verbs_peer(spawn(verbs_peer));
	use_cm_peer(spawn(cm_peer));
}

/* Each WRITE finds the owner asleep, which makes the device open the owner's memory if it can. */
enum { DRIPS = 200 };

static void drip(int first)
{
	for (int at = first; at < first + DRIPS; at++) {
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, at, SGE(A.mr, 8 * at, 8));

		aim(&wr, A.peer.buffer + 8 * at, A.peer.rkey);
		run(wr);
		usleep(500);
	}
}

/* Direct system calls see the device's descriptors too. */
static int open_memories(void)
{
	struct statfs found;
	int count = 0;

	for (int fd = 0; fd < 8192; fd++)
		count += !syscall(SYS_fstatfs, fd, &found) && found.f_type == PROC_SUPER_MAGIC &&
			 (syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) == O_RDWR;
	return count;
}

static void sleeping_owner(int socket)
{
	open_responder(socket);
	expect_pattern(B.buf, 0, 8 * hear(socket));
}

CASE(a_root_peers_memory_is_given_up_with_root)
{
	struct process owner = spawn(sleeping_owner);

	open_requester(owner.socket);
	drip(0);
	drop_root();
	EQUAL(open_memories(), 0);
	drip(DRIPS);
	tell(owner.socket, 2 * DRIPS);
	expect_exit(owner);
}

static void dropping_owner(int socket)
{
	drop_root();
	sleeping_owner(socket);
}

CASE(a_broker_is_not_taken_for_the_peer)
{
	struct process owner = spawn(dropping_owner);

	open_requester(owner.socket);
	drip(0);
	EQUAL(open_memories(), 0);
	tell(owner.socket, DRIPS);
	expect_exit(owner);
}

static void stranger(int socket)
{
	/* No hook sees this, so it is like any other process of that user. */
	OK(syscall(SYS_setresuid, NOBODY, NOBODY, NOBODY));
	hear(socket);
	refused("a stranger's open", !ibv_open_device(ibv_get_device_list(NULL)[0]));
	refused("a stranger's channel", !rdma_create_event_channel());
}

CASE(others_of_the_new_user_cannot_join)
{
	struct process other = spawn(stranger);

	drop_root();
	open_device();
	tell(other.socket, 0);
	expect_exit(other);
}

/* The device adds to the capture that the environment names. */
CASE(roots_other_files_stay_out_of_reach)
{
	const char *names[] = { "../secret", "link", "folder-link/secret" };
	int secret = open(in_fabric("../secret"), O_CREAT | O_RDWR, 0600);

	OK(symlink("../secret", in_fabric("link")));
	OK(symlink("..", in_fabric("folder-link")));
	EQUAL(secret >= 0, true);
	drop_root();
	for (size_t i = 0; i < COUNT(names); i++) {
		OK(setenv("BNXT_RE_PCAP", in_fabric(names[i]), true));
		refused(names[i], !ibv_open_device(ibv_get_device_list(NULL)[0]));
	}
	OK(unsetenv("BNXT_RE_PCAP"));
	open_device();
}

/* Direct system calls see the device's descriptors, which libc shows as closed. */
static int socket_to_broker(void)
{
	for (int fd = 0; fd < 8192; fd++) {
		int type;
		socklen_t length = sizeof(type);

		if (!syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, &type, &length) &&
		    type == SOCK_SEQPACKET && fcntl(fd, F_GETFD) < 0)
			return fd;
	}
	return -1;
}

/* Sends the request of preload/src/broker/message.rs. Returns a socket, or a negated errno. */
static int udp_socket_from_broker(int argument)
{
	enum { BIND_ROCE_PORT = 6, REQUEST_WORDS = 68 };
	int words[REQUEST_WORDS] = { BIND_ROCE_PORT, argument }, reply[2], passed;
	struct cmsghdr control[2] = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec piece = { words, sizeof(words) };
	struct msghdr message = { NULL, 0, &piece, 1, control, CMSG_SPACE(sizeof(int)) };

	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, reply));
	memcpy(CMSG_DATA(control), &reply[1], sizeof(int));
	EQUAL(sendmsg(socket_to_broker(), &message, 0), sizeof(words));
	EQUAL(recvmsg(reply[0], &message, 0), sizeof(int));
	memcpy(&passed, CMSG_DATA(control), sizeof(int));
	return words[0] ? -words[0] : passed;
}

/* An unbound socket that root owns could share the port of any of root's servers. */
CASE(the_brokers_udp_sockets_are_bound_to_the_roce_port)
{
	const char *address = getenv("BNXT_RE_ADDRESS");

	drop_root();
	for (int argument = 0; argument <= AF_INET; argument++) {
		struct sockaddr_in bound = { AF_UNSPEC };
		socklen_t length = sizeof(bound);
		int udp = udp_socket_from_broker(argument);

		/* The bits above the lowest choose an address, and there is at most one. */
		if (!address || argument > 1) {
			EQUAL(udp, -EACCES);
			continue;
		}
		/* This would free a port that the kernel had chosen. */
		OK(connect(udp, (struct sockaddr *)&bound, length));
		OK(getsockname(udp, (struct sockaddr *)&bound, &length));
		EQUAL(bound.sin_addr.s_addr, inet_addr(address));
		EQUAL(ntohs(bound.sin_port), 4791);
		bound.sin_port = 0;
		EQUAL(bind(udp, (struct sockaddr *)&bound, length) < 0 ? errno : 0, EINVAL);
		OK(close(udp));
	}
}
