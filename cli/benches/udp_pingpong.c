/*
 * The least that a ping-pong on UDP can cost: 8 bytes each way, with both ends polling.
 *
 *   udp_pingpong PORT COUNT OWN_ADDRESS [SERVER_ADDRESS]
 *
 * The client prints half of the median round trip, in microseconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

static void say(int line, struct sockaddr_in *peer)
{
	static const char message[8];

	sendto(line, message, sizeof(message), 0, (struct sockaddr *)peer, sizeof(*peer));
}

int main(int argc, char **argv)
{
	if (argc < 4)
		errx(2, "usage: udp_pingpong PORT COUNT OWN_ADDRESS [SERVER_ADDRESS]");
	struct sockaddr_in own = { AF_INET, htons(atoi(argv[1])), { inet_addr(argv[3]) } }, peer = own;
	int count = atoi(argv[2]), is_client = argc > 4;
	int line = socket(AF_INET, SOCK_DGRAM, 0);
	double *trips = calloc(count, sizeof(*trips));
	socklen_t size = sizeof(peer);
	char message[8] = "";

	if (bind(line, (struct sockaddr *)&own, size))
		err(1, "bind");
	if (is_client)
		peer.sin_addr.s_addr = inet_addr(argv[4]);
	for (int i = 0; i < count; i++) {
		double start = now_us();

		if (is_client)
			say(line, &peer);
		while (recvfrom(line, message, sizeof(message), MSG_DONTWAIT, (struct sockaddr *)&peer, &size) < 8)
			continue;
		if (!is_client)
			say(line, &peer);
		trips[i] = now_us() - start;
	}
	qsort(trips, count, sizeof(*trips), ascending);
	if (is_client)
		printf("%.3f\n", trips[count / 2] / 2);
	return 0;
}
