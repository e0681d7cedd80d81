/* Addresses and ports. */
#include "cm.h"

enum { SOME_PORT = 7471, DEFAULT = -1 };

struct binding {
	const char *host;
	int af_only;
};

static struct rdma_cm_id *with_af_only(int value)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	if (value != DEFAULT)
		OK(set_switch(id, RDMA_OPTION_ID_AFONLY, value));
	return id;
}

/* The errno with which a second id is refused the port. */
static int try_binding(struct binding binding)
{
	struct rdma_cm_id *id = with_af_only(binding.af_only);
	int error = rdma_bind_addr(id, at(binding.host, SOME_PORT)) ? errno : 0;

	destroy(id);
	return error;
}

static struct binding nth_binding(int nth)
{
	const struct binding all[] = {
		{ ADDRESS, DEFAULT }, { OTHER_ADDRESS, DEFAULT }, { "0.0.0.0", DEFAULT }, { ADDRESS, 0 },
		{ "0.0.0.0", 0 }, { ADDRESS6, DEFAULT }, { "::", DEFAULT }, { ADDRESS6, 1 }, { "::", 1 },
	};

	return all[nth];
}

/* Each binding against each: U for EADDRINUSE, and N for EADDRNOTAVAIL. */
static const char *const conflicts[] = {
	"U-NUN-N--", "-UN-N-N--", "NNNNNNN--", "U-NUN-N-N", "NNNNNNNNN",
	"--N-NUNUN", "NNNNNNNNN", "----NUNUN", "---NNNNNN",
};

static void check_conflicts(int first)
{
	for (size_t second = 0; second < COUNT(conflicts); second++) {
		char letter = conflicts[first][second];
		int wanted = letter == 'U' ? EADDRINUSE : letter == 'N' ? EADDRNOTAVAIL : 0;
		int got = try_binding(nth_binding(second));

		if (got != wanted)
			fail("expected errno %d for binding %zu after %d, got %d", wanted, second, first, got);
	}
}

static void check_conflicts_as_told(int socket)
{
	for (size_t i = 0; i < COUNT(conflicts); i++) {
		check_conflicts(hear(socket));
		tell(socket, 0);
	}
}

CASE(port_conflicts_within_a_process_and_between_two)
{
	struct process other = spawn(check_conflicts_as_told);

	for (size_t first = 0; first < COUNT(conflicts); first++) {
		struct rdma_cm_id *id = with_af_only(nth_binding(first).af_only);

		OK(rdma_bind_addr(id, at(nth_binding(first).host, SOME_PORT)));
		check_conflicts(first);
		tell(other.socket, first);
		hear(other.socket);
		destroy(id);
	}
	expect_exit(other);
}

CASE(af_only_counts_after_binding_too)
{
	struct rdma_cm_id *id = with_af_only(0);

	OK(rdma_bind_addr(id, at("::", SOME_PORT)));
	for (int only = 1; only >= 0; only--) {
		OK(set_switch(id, RDMA_OPTION_ID_AFONLY, only));
		EQUAL(try_binding(nth_binding(0)), only ? 0 : EADDRNOTAVAIL);
	}
}

CASE(an_ipv4_wildcard_takes_ipv6_calls_if_told_to)
{
	struct rdma_cm_id *listener = with_af_only(0);

	OK(rdma_listen(listener, 0));
	struct rdma_cm_id *caller = resolve_address(new_id(RDMA_PS_TCP), ADDRESS6, port_of(listener));

	EQUAL(rdma_get_local_addr(call(resolve_route(caller), listener))->sa_family, AF_INET6);
}

CASE(a_shared_port_cannot_listen)
{
	const char *others[] = { ADDRESS, "0.0.0.0" };

	for (int i = 0; i < 2; i++) {
		struct rdma_cm_id *ids[] = { new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP) };

		for (int j = 0; j < 2; j++) {
			OK(set_switch(ids[j], RDMA_OPTION_ID_REUSEADDR, 1));
			OK(rdma_bind_addr(ids[j], at(j ? others[i] : ADDRESS, SOME_PORT)));
		}
		FAILS(rdma_listen(ids[0], 0), i ? EADDRNOTAVAIL : EADDRINUSE);
		destroy(ids[1]);
		OK(rdma_listen(ids[0], 0));
		destroy(ids[0]);
	}
}

CASE(addresses_that_cannot_be_bound)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct sockaddr *link_local = at("fe80::7", 0);
	char mapped[64];

	snprintf(mapped, sizeof(mapped), "::ffff:%s", ADDRESS);
	FAILS(rdma_bind_addr(id, at(mapped, 0)), EADDRNOTAVAIL);
	FAILS(rdma_bind_addr(id, at("::ffff:0.0.0.0", 0)), EADDRNOTAVAIL);
	FAILS(rdma_bind_addr(id, at("203.0.113.7", 0)), EADDRNOTAVAIL);
	FAILS(rdma_bind_addr(id, at("2001:db8:7::7", 0)), EADDRNOTAVAIL);
	FAILS(rdma_bind_addr(id, link_local), EINVAL);
	OK(rdma_bind_addr(id, at(ADDRESS, 0)));
	EQUAL(rdma_get_peer_addr(id)->sa_family, AF_INET);

	((struct sockaddr_in6 *)link_local)->sin6_scope_id = 1;
	FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), link_local), ENODEV);
	FAILS(rdma_bind_addr(new_id(RDMA_PS_IPOIB), at(ADDRESS, 0)), EINVAL);
	OK(rdma_bind_addr(new_id(RDMA_PS_IPOIB), at("0.0.0.0", 0)));
}

CASE(addresses_that_cannot_be_resolved)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *ipoib = new_id(RDMA_PS_IPOIB);
	char mapped[64];

	snprintf(mapped, sizeof(mapped), "::ffff:%s", ADDRESS);
	FAILS(rdma_resolve_addr(id, NULL, at(mapped, SOME_PORT), WAIT_MS), ENETUNREACH);
	resolve_address(id, ADDRESS6, SOME_PORT);
	OK(rdma_resolve_addr(ipoib, NULL, at(ADDRESS, SOME_PORT), WAIT_MS));
	comes(ipoib, RDMA_CM_EVENT_ADDR_ERROR, -EINVAL);

	/* The source is bound before the two are compared. */
	id = new_id(RDMA_PS_TCP);
	FAILS(rdma_resolve_addr(id, at(ADDRESS, SOME_PORT), at(ADDRESS6, SOME_PORT), WAIT_MS), EINVAL);
	EQUAL(try_binding(nth_binding(0)), EADDRINUSE);
}

CASE(a_listener_at_another_address_refuses_as_a_program_does)
{
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, OTHER_ADDRESS), *caller = caller_of(listener);
	struct rdma_cm_id *late = caller_of(listener);

	OK(rdma_connect(caller, terms(0)));
	comes(caller, RDMA_CM_EVENT_REJECTED, 28);
	destroy(listener);
	OK(rdma_connect(late, terms(0)));
	comes(late, RDMA_CM_EVENT_REJECTED, 8);
}
