/* An ordinary TCP echo server or client, which knows nothing of RDMA: sockets server|client PORT */
#include <arpa/inet.h>
#include <assert.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROUNDS = 50, BYTES = 20000 };

static void read_all(int fd, char *bytes)
{
	for (ssize_t done = 0, count; done < BYTES; done += count) {
		assert(poll(&(struct pollfd){ fd, POLLIN }, 1, -1) == 1);
		assert((count = read(fd, bytes + done, BYTES - done)) > 0);
	}
}

static void write_all(int fd, const char *bytes)
{
	for (ssize_t done = 0, count; done < BYTES; done += count)
		assert((count = send(fd, bytes + done, BYTES - done, 0)) > 0);
}

int main(int argc, char **argv)
{
	static char sent[BYTES], got[BYTES];
	struct sockaddr_in address = { AF_INET, htons(atoi(argv[2])), { htonl(INADDR_LOOPBACK) } };
	int fd = socket(AF_INET, SOCK_STREAM, 0), is_server = !strcmp(argv[1], "server");

	assert(fd >= 0);
	if (is_server) {
		assert(bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0 && listen(fd, 1) == 0);
		puts("listening");
		fflush(stdout);
		assert((fd = accept(fd, NULL, NULL)) >= 0);
	} else {
		assert(connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0);
	}
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < BYTES; i++)
			sent[i] = i % 251 + round;
		if (!is_server)
			write_all(fd, sent);
		read_all(fd, got);
		assert(!memcmp(sent, got, BYTES));
		if (is_server)
			write_all(fd, got);
	}
	if (is_server)
		assert(read(fd, got, 1) == 0);
	return close(fd);
}
