/* Every call in every state of an id. */
#include "cm.h"

/* A state is that of the caller, unless its name says otherwise. */
enum state {
	IDLE, WILDCARD, BOUND, LISTENING, ADDRESS_RESOLVED, ROUTE_RESOLVED, REQ_SENT, PASSIVE_REQ_RECEIVED,
	REJECTED, PASSIVE_REJECTED, PASSIVE_REP_SENT, REP_RECEIVED, ESTABLISHED, DREQ_SENT,
	PASSIVE_DREQ_RECEIVED, TIMEWAIT, UD_REQ_SENT, UD_PASSIVE_REQ_RECEIVED, UD_FOUND, UD_PASSIVE_ACCEPTED,
};

enum call {
	BIND, LISTEN, ADDR, ROUTE, CONNECT, ACCEPT, ESTABLISH, REJECT, DISCONNECT, NOTIFY, MIGRATED,
	INIT, RTR, RTS, SQD, REUSE, NO_REUSE, AF_ONLY, TOS, TIMEOUT, JOIN, CALLS,
};

/*
 * A cell has the call's result, the id's event and the other end's event.
 * Results: 0 success, I EINVAL, C EISCONN, and . where librdmacm itself would crash.
 * Events: Addr and Route resolved, reQuest, resPonse, Established, reJected, Unreachable and
 * Disconnected.
 */
static const char *const expected[] = {
	/*                           BND LSN ADR RTE CON ACC EST REJ DIS NFY MIG INI RTR RTS SQD REU NRE AFO TOS TMO JOI */
	[IDLE] =                    "0-- 0-- 0A- ... ... ... I-- I-- I-- I-- I-- I-- I-- I-- I-- 0-- 0-- 0-- 0-- 0-- I--",
	[WILDCARD] =                "I-- 0-- 0A- ... ... ... I-- I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- 0-- 0-- 0-- I--",
	[BOUND] =                   "I-- 0-- 0A- I-- I-- I-- I-- I-- I-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- 0-- 0-- 0-- I--",
	[LISTENING] =               "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- I-- I-- I-- I-- I-- I-- I-- 0-- 0-- I--",
	[ADDRESS_RESOLVED] =        "I-- I-- I-- 0R- I-- I-- I-- I-- I-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- 0-- I--",
	[ROUTE_RESOLVED] =          "I-- I-- I-- I-- 0-Q I-- I-- I-- I-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- 0-- I--",
	[REQ_SENT] =                "I-- I-- I-- I-- I-- I-- I-- 0-- 0-- I-- I-- 0-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[PASSIVE_REQ_RECEIVED] =    "I-- I-- I-- I-- I-- 0-P I-J 0-J 0-- I-- I-- 0-- 0-- 0-- I-- 0-- I-- I-- 0-- 0-- I--",
	[REJECTED] =                "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[PASSIVE_REJECTED] =        "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[PASSIVE_REP_SENT] =        "I-- I-- I-- I-- I-- I-J I-J 0-J 0-- 0E- I-- 0-- 0-- 0-- I-- 0-- I-- I-- 0-- 0-- I--",
	[REP_RECEIVED] =            "I-- I-- I-- I-- I-- I-J 0-E 0-J 0-- I-- I-- 0-- 0-- 0-- I-- 0-- I-- I-- 0-- 0-- I--",
	[ESTABLISHED] =             "I-- I-- I-- I-- I-- I-- I-- I-- 0-D C-- 0-- 0-- 0-- 0-- I-- 0-- I-- I-- 0-- 0-- I--",
	[DREQ_SENT] =               "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[PASSIVE_DREQ_RECEIVED] =   "I-- I-- I-- I-- I-- I-- I-- I-- 0-D I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[TIMEWAIT] =                "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- I--",
	[UD_REQ_SENT] =             "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- I-- I--",
	[UD_PASSIVE_REQ_RECEIVED] = "I-- I-- I-- I-- I-- 0-E 0-E 0-U 0-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- I-- I--",
	[UD_FOUND] =                "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- I-- I--",
	[UD_PASSIVE_ACCEPTED] =     "I-- I-- I-- I-- I-- I-- I-- I-- 0-- I-- I-- 0-- 0-- 0-- 0-- 0-- I-- I-- 0-- I-- I--",
};

static struct rdma_cm_id *listener, *active, *passive;

/* Makes those ids, and gives the one that is in this state. */
static struct rdma_cm_id *reach(enum state state)
{
	enum rdma_port_space space = state >= UD_REQ_SENT ? RDMA_PS_UDP : RDMA_PS_TCP;

	listener = listener_at(space, ADDRESS);
	active = new_id(space);
	passive = NULL;
	if (state >= WILDCARD && state <= LISTENING)
		OK(rdma_bind_addr(active, at(state == WILDCARD ? "0.0.0.0" : ADDRESS, 0)));
	if (state == LISTENING)
		OK(rdma_listen(active, 0));
	if (state >= ADDRESS_RESOLVED)
		resolve_address(active, ADDRESS, port_of(listener));
	if (state >= ROUTE_RESOLVED)
		resolve_route(active);
	if (state >= REQ_SENT)
		passive = call(active, listener);
	if (state == REJECTED || state == PASSIVE_REJECTED) {
		OK(rdma_reject(passive, NULL, 0));
		comes(active, RDMA_CM_EVENT_REJECTED, 28);
	}
	if ((state >= PASSIVE_REP_SENT && state <= TIMEWAIT) || state >= UD_FOUND)
		accept_call(active, passive);
	if (state >= ESTABLISHED && state <= TIMEWAIT)
		confirm(active, passive);
	if (state >= DREQ_SENT && state <= TIMEWAIT) {
		OK(rdma_disconnect(active));
		comes(passive, RDMA_CM_EVENT_DISCONNECTED, 0);
	}
	if (state == TIMEWAIT) {
		OK(rdma_disconnect(passive));
		comes(active, RDMA_CM_EVENT_DISCONNECTED, 0);
	}
	switch (state) {
	case PASSIVE_REQ_RECEIVED:
	case PASSIVE_REJECTED:
	case PASSIVE_REP_SENT:
	case PASSIVE_DREQ_RECEIVED:
	case UD_PASSIVE_REQ_RECEIVED:
	case UD_PASSIVE_ACCEPTED:
		return passive;
	default:
		return active;
	}
}

static int make_call(struct rdma_cm_id *id, enum call call)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT + call - INIT };

	switch (call) {
	case BIND: return rdma_bind_addr(id, at(ADDRESS, 0));
	case LISTEN: return rdma_listen(id, 0);
	case ADDR: return rdma_resolve_addr(id, NULL, at(ADDRESS, port_of(listener)), WAIT_MS);
	case ROUTE: return rdma_resolve_route(id, WAIT_MS);
	case CONNECT: return rdma_connect(id, terms(0));
	case ACCEPT: return rdma_accept(id, terms(0));
	case ESTABLISH: return rdma_establish(id);
	case REJECT: return rdma_reject(id, NULL, 0);
	case DISCONNECT: return rdma_disconnect(id);
	case NOTIFY: return rdma_notify(id, IBV_EVENT_COMM_EST);
	case MIGRATED: return rdma_notify(id, IBV_EVENT_PATH_MIG);
	case REUSE:
	case NO_REUSE: return set_switch(id, RDMA_OPTION_ID_REUSEADDR, call == REUSE);
	case AF_ONLY: return set_switch(id, RDMA_OPTION_ID_AFONLY, 1);
	case TOS: return set_byte(id, RDMA_OPTION_ID_TOS, 32);
	case TIMEOUT: return set_byte(id, RDMA_OPTION_ID_ACK_TIMEOUT, 14);
	case JOIN: return rdma_join_multicast(id, at("239.0.0.1", 0), NULL);
	default: return rdma_init_qp_attr(id, &attr, &(int){ 0 });
	}
}

static char event_of(struct rdma_cm_id *id, bool is_expected)
{
	static const char letters[] = "A?R?QP?UJED";
	struct rdma_cm_event event;

	/* That one comes when it will. */
	do {
		if (!take_event(id, &event, is_expected ? WAIT_MS : atoi(setting("SETTLE_MS", "0"))))
			return '-';
	} while (event.event == RDMA_CM_EVENT_TIMEWAIT_EXIT);
	if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
		passive = event.id;
	return event.event < strlen(letters) ? letters[event.event] : '?';
}

static void check_row(enum state state)
{
	char *row = strdup(expected[state]);

	for (enum call call = 0; call < CALLS; call++) {
		char *cell = row + 4 * call;

		if (cell[0] == '.')
			continue;
		struct rdma_cm_id *id = reach(state), *other = id == passive ? active : passive ?: listener;

		cell[0] = !make_call(id, call) ? '0' : errno == EINVAL ? 'I' : errno == EISCONN ? 'C' : '?';
		cell[2] = event_of(other, cell[2] != '-');
		cell[1] = event_of(id, cell[1] != '-');
		/* Linux goes on repeating the REQ or REP of an id that rejects, and destroying it waits. */
		if ((state == REQ_SENT || state == PASSIVE_REP_SENT) && call >= ACCEPT && call <= REJECT)
			continue;
		destroy(active);
		destroy(listener);
		if (passive)
			destroy(passive);
	}
	if (strcmp(row, expected[state]))
		fail("in state %d, expected\n%s, got\n%s", state, expected[state], row);
}

static void check_rows(enum state first, enum state last)
{
	for (enum state state = first; state <= last; state++)
		check_row(state);
}

CASE(calls_before_connecting)
{
	check_rows(IDLE, ROUTE_RESOLVED);
}

CASE(calls_while_connecting)
{
	check_rows(REQ_SENT, REP_RECEIVED);
}

CASE(calls_after_connecting)
{
	check_rows(ESTABLISHED, TIMEWAIT);
}

CASE(calls_on_datagram_ids)
{
	check_rows(UD_REQ_SENT, UD_PASSIVE_ACCEPTED);
}
