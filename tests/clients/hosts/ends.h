/*
 * Cases in two halves, on the conformance suite's harness, for devices that may be on two hosts.
 * NAME_responder listens on TCP at $RESPONDER and $TCP_PORT, and NAME_requester calls it.
 */
#include "harness.h"
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>

static int call(bool is_requester)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, *at;

	OK(getaddrinfo(getenv("RESPONDER"), getenv("TCP_PORT"), &hints, &at));
	int line = socket(at->ai_family, SOCK_STREAM, 0);

	OK(setsockopt(line, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	config.wait_ms = 60000;
	if (is_requester) {
		OK(connect(line, at->ai_addr, at->ai_addrlen));
		return line;
	}
	OK(bind(line, at->ai_addr, at->ai_addrlen));
	OK(listen(line, 1));
	return accept(line, NULL, NULL);
}
