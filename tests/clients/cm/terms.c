/* Options, private data and the attributes that they lead to. */
#include "cm.h"

#include <infiniband/sa.h>

static struct ibv_qp_attr attributes(struct rdma_cm_id *id, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	OK(rdma_init_qp_attr(id, &attr, &(int){ 0 }));
	return attr;
}

static int ack_delay(struct rdma_cm_id *id)
{
	struct ibv_device_attr attr;

	OK(ibv_query_device(id->verbs, &attr));
	return attr.local_ca_ack_delay;
}

CASE(bad_options)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	FAILS(set_switch(id, RDMA_OPTION_ID_TOS, 0), EINVAL);
	FAILS(set_switch(id, RDMA_OPTION_ID_ACK_TIMEOUT, 0), EINVAL);
	FAILS(set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
	FAILS(set_byte(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
	FAILS(set_byte(id, 99, 0), ENOSYS);
	FAILS(rdma_set_option(id, 99, 0, "", 1), ENOSYS);
	FAILS(rdma_set_option(id, RDMA_OPTION_IB, 99, "", 1), ENOSYS);
	FAILS(rdma_set_option(id, 99, 0, NULL, 1), EFAULT);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, NULL, 0), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, "", 1 << 30), EINVAL);
}

CASE(a_route_needs_a_timeout)
{
	struct rdma_cm_id *id = resolve_address(new_id(RDMA_PS_TCP), ADDRESS, 7471);

	FAILS(rdma_resolve_route(id, 0), EINVAL);
	resolve_route(id);
}

static int set_path(struct rdma_cm_id *id, struct ibv_path_data *path, size_t length)
{
	return rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, length);
}

CASE(a_path_record_stands_in_for_resolving)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct ibv_path_data path = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .tclass = 96, .mtu = 0x80 | IBV_MTU_512, .packetlifetime = 0x80 | 12 },
	};

	FAILS(set_path(id, &path, sizeof(path)), EINVAL);
	resolve_address(id, ADDRESS, 7471);
	FAILS(set_path(id, &path, sizeof(path) - 1), EINVAL);
	FAILS(set_path(id, &(struct ibv_path_data){ .path = path.path }, sizeof(path)), EINVAL);
	OK(set_path(id, &path, sizeof(path)));
	comes(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	EQUAL(id->route.path_rec->traffic_class, 96);
	EQUAL(id->route.path_rec->mtu, IBV_MTU_512);
	EQUAL(id->route.path_rec->packet_life_time, 12);
	FAILS(set_path(id, &path, sizeof(path)), EINVAL);
}

CASE(only_the_callers_type_of_service_counts_and_only_before_its_route)
{
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, ADDRESS), *passive;
	struct rdma_cm_id *active = resolve_address(new_id(RDMA_PS_TCP), ADDRESS, port_of(listener));

	OK(set_byte(listener, RDMA_OPTION_ID_TOS, 8));
	OK(set_byte(active, RDMA_OPTION_ID_TOS, 32));
	OK(set_byte(resolve_route(active), RDMA_OPTION_ID_TOS, 104));
	OK(set_byte(passive = call(active, listener), RDMA_OPTION_ID_TOS, 64));
	accept_call(active, passive);
	EQUAL(attributes(active, IBV_QPS_RTR).ah_attr.grh.traffic_class, 32);
	EQUAL(attributes(passive, IBV_QPS_RTR).ah_attr.grh.traffic_class, 32);
}

CASE(a_timeout_is_exact_only_for_the_id_that_sets_it)
{
	enum { UNSET = -1 };
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, ADDRESS);
	int delay = ack_delay(listener), usual = delay == 16 ? 18 : 17;
	/* What the caller sets before its route and after it, and what each end's QP then gets. */
	const struct {
		int early, late, active, passive;
	} rows[] = {
		{ UNSET, UNSET, usual, usual }, { UNSET, 10, 10, usual }, { 0, UNSET, 0, usual },
		{ 10, UNSET, 10, delay }, { delay, UNSET, delay, delay + 1 }, { 20, 12, 12, 20 },
	};

	OK(set_byte(listener, RDMA_OPTION_ID_ACK_TIMEOUT, 5));
	for (size_t i = 0; i < COUNT(rows); i++) {
		struct rdma_cm_id *active = resolve_address(new_id(RDMA_PS_TCP), ADDRESS, port_of(listener));

		if (rows[i].early != UNSET)
			OK(set_byte(active, RDMA_OPTION_ID_ACK_TIMEOUT, rows[i].early));
		EQUAL(resolve_route(active)->route.path_rec->packet_life_time, rows[i].early > 0 ? rows[i].early - 1 : 16);
		if (rows[i].late != UNSET)
			OK(set_byte(active, RDMA_OPTION_ID_ACK_TIMEOUT, rows[i].late));
		struct rdma_cm_id *passive = call(active, listener);

		accept_call(active, passive);
		EQUAL(attributes(active, IBV_QPS_RTS).timeout, rows[i].active);
		EQUAL(attributes(passive, IBV_QPS_RTS).timeout, rows[i].passive);
		OK(set_byte(passive, RDMA_OPTION_ID_ACK_TIMEOUT, 7));
		EQUAL(attributes(passive, IBV_QPS_RTS).timeout, 7);
	}
}

CASE(an_id_with_no_connection_gives_the_attributes_of_init)
{
	for (int is_ud = 0; is_ud < 2; is_ud++) {
		struct rdma_cm_id *id = resolve_address(new_id(is_ud ? RDMA_PS_UDP : RDMA_PS_TCP), ADDRESS, 7471);
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
		int mask;

		OK(rdma_init_qp_attr(id, &attr, &mask));
		EQUAL(mask, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
		attr.qp_state = IBV_QPS_UNKNOWN;
		FAILS(rdma_init_qp_attr(id, &attr, &mask), EINVAL);
	}
}

CASE(too_much_private_data_ends_only_an_acceptance)
{
	const struct {
		enum rdma_port_space space;
		int request, reply, refusal;
		enum rdma_cm_event_type refused;
		int status;
	} rows[] = {
		{ RDMA_PS_TCP, 56, 196, 148, RDMA_CM_EVENT_REJECTED, 28 },
		{ RDMA_PS_UDP, 180, 136, 136, RDMA_CM_EVENT_UNREACHABLE, 2 },
	};

	for (size_t i = 0; i < COUNT(rows); i++) {
		struct rdma_cm_id *listener = listener_at(rows[i].space, ADDRESS), *active = caller_of(listener);

		FAILS(rdma_connect(active, terms(rows[i].request + 1)), EINVAL);
		OK(rdma_connect(active, terms(rows[i].request)));
		struct rdma_cm_event event = comes(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);

		EQUAL(event.param.conn.private_data_len, rows[i].request);
		FAILS(rdma_reject(event.id, terms(0)->private_data, rows[i].refusal + 1), EINVAL);
		OK(rdma_accept(event.id, terms(rows[i].reply)));
		EQUAL(take_event(active, &event, WAIT_MS), true);
		EQUAL(event.status, 0);
		EQUAL(event.param.conn.private_data_len, rows[i].reply);

		struct rdma_cm_id *passive = call(active = caller_of(listener), listener);

		FAILS(rdma_accept(passive, terms(rows[i].reply + 1)), EINVAL);
		EQUAL(comes(active, rows[i].refused, rows[i].status).param.conn.private_data_len, rows[i].refusal);
	}
}

CASE(a_qp_number_serves_one_connection)
{
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, ADDRESS);
	struct rdma_cm_id *first = caller_of(listener), *second = caller_of(listener);
	struct rdma_conn_param same = *terms(0);

	OK(rdma_connect(first, &same));
	struct rdma_cm_id *passive = comes(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;

	accept_call(first, passive);
	confirm(first, passive);
	OK(rdma_connect(second, &same));
	comes(second, RDMA_CM_EVENT_REJECTED, 10);
	comes(first, RDMA_CM_EVENT_DISCONNECTED, 0);

	/* The same goes for the number in a reply. */
	same = *terms(0);
	first = caller_of(listener);
	OK(rdma_accept(call(first, listener), &same));
	comes(first, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
	passive = call(caller_of(listener), listener);
	OK(rdma_accept(passive, &same));
	comes(passive, RDMA_CM_EVENT_REJECTED, 10);
}
