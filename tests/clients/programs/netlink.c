/* Checks RDMA netlink's framing and errors, and each way of using its socket. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <linux/netlink.h>
#include <poll.h>
#include <rdma/rdma_netlink.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#define NLDEV(command) RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_##command)

struct request {
	struct nlmsghdr header;
	struct { struct nlattr header; __u32 value; } attributes[2];
};

static int fd;
static struct nlmsghdr reply[256];

/* An attribute of type 0 is padding. */
static struct request request(int type, int flags, __u32 device, int attribute, __u32 value)
{
	return (struct request){
		{ sizeof(struct request), type, NLM_F_REQUEST | flags, 42 },
		{ { { 8, RDMA_NLDEV_ATTR_DEV_INDEX }, device }, { { 8, attribute }, value } },
	};
}

static int is_readable(void)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, 0);
}

/* Gives the code in the only reply, which must be of this type. */
static int outcome(struct request asked, int type)
{
	assert(send(fd, &asked, sizeof(asked), 0) == sizeof(asked));
	assert(recv(fd, reply, sizeof(reply), 0) == reply->nlmsg_len && !is_readable());
	assert(reply->nlmsg_type == type && reply->nlmsg_seq == 42);
	return -*(int *)NLMSG_DATA(reply);
}

static void errors(void)
{
	const int port = RDMA_NLDEV_ATTR_PORT_INDEX;

	assert(outcome(request(NLDEV(GET), 0, 1, 0, 0), NLMSG_ERROR) == EINVAL);
	assert(reply->nlmsg_len == NLMSG_LENGTH(sizeof(int) + sizeof(struct request)));
	assert(outcome(request(NLDEV(PORT_GET), 0, 0, port, 2), NLMSG_ERROR) == EINVAL);
	assert(outcome(request(NLDEV(PORT_GET), NLM_F_DUMP, 1, 0, 0), NLMSG_DONE) == EINVAL);
	assert(outcome(request(NLDEV(SYS_GET), NLM_F_DUMP, 0, 0, 0), NLMSG_ERROR) == EINVAL);
	assert(outcome(request(NLDEV(RES_QP_GET), NLM_F_DUMP, 0, 0, 0), NLMSG_DONE) == 0);
	assert(outcome(request(NLDEV(RES_PD_GET), 0, 0, RDMA_NLDEV_ATTR_RES_PDN, 9), NLMSG_ERROR) == ENOENT);
	assert(outcome(request(NLDEV(GET_CHARDEV), 0, 0, RDMA_NLDEV_ATTR_CHARDEV_TYPE, 'x'), NLMSG_ERROR) == EOPNOTSUPP);
	assert(outcome(request(NLDEV(DELLINK), 0, 0, 0, 0), NLMSG_ERROR) == EPERM);
	assert(outcome(request(NLDEV(GET) + 900, 0, 0, 0, 0), NLMSG_ERROR) == EINVAL);
	assert(outcome(request(RDMA_NL_GET_TYPE(1, 1), 0, 0, 0, 0), NLMSG_ERROR) == EINVAL);
	assert(outcome(request(NLMSG_NOOP, NLM_F_ACK, 0, 0, 0), NLMSG_ERROR) == 0);
	/* What is too short for a header is dropped. */
	assert(send(fd, "short", 5, 0) == 5 && !is_readable());
}

static void calls(void)
{
	struct request two[] = { request(NLDEV(GET), NLM_F_ACK, 0, 0, 0), request(NLDEV(GET), NLM_F_DUMP, 0, 0, 0) };
	struct sockaddr_nl own, sender = { .nl_pid = 7 };
	socklen_t length = sizeof(own);
	struct iovec out[] = { { two, 10 }, { (char *)two + 10, sizeof(two) - 10 } }, in = { reply, sizeof(reply) };
	struct mmsghdr message = { { &sender, sizeof(sender), &in, 1 } };

	assert(writev(fd, out, 2) == sizeof(two) && is_readable());
	assert(getsockname(fd, (void *)&own, &length) == 0 && length == sizeof(own));
	assert(own.nl_family == AF_NETLINK && own.nl_pid != 0);
	ssize_t size = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC);
	assert(read(fd, reply, sizeof(reply)) == size && memmem(reply, size, "bnxt_re0", 9));
	assert(reply->nlmsg_type == NLDEV(GET) && reply->nlmsg_flags == 0 && reply->nlmsg_pid == own.nl_pid);
	assert(recvfrom(fd, reply, sizeof(reply), 0, (void *)&sender, &length) > 0 && length == sizeof(sender));
	assert(reply->nlmsg_type == NLMSG_ERROR && sender.nl_family == AF_NETLINK && sender.nl_pid == 0);
	sender.nl_pid = 7;
	assert(recvmmsg(fd, &message, 1, 0, NULL) == 1 && reply->nlmsg_flags == NLM_F_MULTI && sender.nl_pid == 0);
	assert(readv(fd, &in, 1) > 0 && reply->nlmsg_type == NLMSG_DONE);
	assert(recv(fd, reply, sizeof(reply), MSG_DONTWAIT) == -1 && errno == EAGAIN);

	int copy = dup(fd);
	assert(close(fd) == 0 && write(copy, two + 1, sizeof(*two)) == sizeof(*two));
	assert(recvmsg(copy, &message.msg_hdr, 0) == size && message.msg_hdr.msg_namelen == sizeof(sender));
}

int main(void)
{
	assert(socket(AF_NETLINK, SOCK_STREAM, NETLINK_RDMA) == -1 && errno == ESOCKTNOSUPPORT);
	fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
	errors();
	calls();
	return 0;
}
