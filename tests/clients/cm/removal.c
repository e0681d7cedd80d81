/*
 * What a program sees when its device is removed and comes back. Unlike the other cases here, these
 * need the launcher, with two devices, and `./bnxt-re`.
 */
#include "cm.h"

static void remove_device(void)
{
	OK(system("./bnxt-re fault remove=true device=bnxt_re0 >/dev/null"));
}

static void restore_device(void)
{
	OK(system("./bnxt-re fault --clear >/dev/null"));
}

static int count_devices(void)
{
	int count;

	ibv_free_device_list(MADE(ibv_get_device_list(&count)));
	return count;
}

static void stays_quiet(struct rdma_cm_id *id)
{
	struct rdma_cm_event event;

	if (take_event(id, &event, QUIET_MS))
		fail("expected no event, got %s", rdma_event_str(event.event));
}

CASE(each_id_on_the_device_is_told_once_and_can_only_be_destroyed)
{
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, ADDRESS);
	struct rdma_cm_id *wildcard = listener_at(RDMA_PS_TCP, "0.0.0.0");
	struct rdma_cm_id *active = caller_of(listener), *passive = call(active, listener);
	struct rdma_cm_id *resolved = caller_of(listener), *late = new_id(RDMA_PS_TCP);
	struct rdma_cm_id *attached[] = { listener, active, passive, resolved };
	int freed = port_of(listener);

	accept_call(active, passive);
	confirm(active, passive);
	remove_device();
	for (size_t i = 0; i < COUNT(attached); i++)
		comes(attached[i], RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
	stays_quiet(wildcard);
	FAILS(rdma_connect(resolved, terms(0)), ENXIO);
	FAILS(rdma_disconnect(active), ENXIO);

	FAILS(rdma_bind_addr(late, at(ADDRESS, 0)), ENODEV);
	OK(rdma_bind_addr(late, at("0.0.0.0", freed)));
	OK(rdma_resolve_addr(late, NULL, at(ADDRESS, freed), WAIT_MS));
	comes(late, RDMA_CM_EVENT_ADDR_ERROR, -ENODEV);
	for (size_t i = 0; i < COUNT(attached); i++) {
		EQUAL(readable(attached[i]->channel->fd, 0), false);
		destroy(attached[i]);
	}
	restore_device();
}

CASE(librdmacm_opens_the_device_afresh_each_time_that_it_comes_back)
{
	struct rdma_cm_id *wildcard = listener_at(RDMA_PS_TCP, "0.0.0.0");

	for (int round = 0; round < 3; round++) {
		struct rdma_cm_id *active = caller_of(wildcard), *passive = call(active, wildcard);

		accept_call(active, passive);
		confirm(active, passive);
		OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(passive->verbs))));
		remove_device();
		comes(active, RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
		comes(passive, RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
		restore_device();
		FAILS(!ibv_alloc_pd(passive->verbs), EIO);
		destroy(active);
		destroy(passive);
	}
}

static void *await_completion(void *unused)
{
	struct ibv_cq *cq;
	void *cq_context;

	FAILS(ibv_get_cq_event(config.channel, &cq, &cq_context), EIO);
	return unused;
}

CASE(a_context_gets_device_fatal_and_then_only_eio)
{
	int refusal = getenv("RDMAV_ALLOW_DISASSOC_DESTROY") ? 0 : EIO;
	struct ibv_async_event event;

	channel_pair();
	receive(1, 8);
	OK(ibv_req_notify_cq(B.recv_cq, 0));
	pthread_t waiter = start_thread(await_completion, NULL);

	await_sleep(waiter);
	remove_device();
	OK(pthread_join(waiter, NULL));
	expect_event(IBV_EVENT_DEVICE_FATAL);
	FAILS(ibv_get_async_event(context, &event), EIO);
	EQUAL(ibv_query_port(context, PORT, &port), EIO);
	FAILS(!ibv_alloc_pd(context), EIO);
	EQUAL(ibv_destroy_qp(B.qp), refusal);
	EQUAL(ibv_destroy_cq(B.recv_cq), refusal);
	EQUAL(ibv_dereg_mr(B.mr), refusal);
	restore_device();
	OK(ibv_close_device(context));
}

CASE(the_device_leaves_the_list_and_comes_back_with_a_new_index)
{
	open_device();
	int index = ibv_get_device_index(context->device);

	remove_device();
	EQUAL(count_devices(), 1);
	FAILS(access("/sys/class/infiniband/bnxt_re0", F_OK), ENOENT);
	FAILS(access("/dev/infiniband/uverbs0", F_OK), ENOENT);
	restore_device();
	EQUAL(count_devices(), 2);
	for (struct ibv_device **each = MADE(ibv_get_device_list(NULL)); *each; each++) {
		EQUAL(ibv_get_device_index(*each) == index, false);
		MADE(ibv_alloc_pd(MADE(ibv_open_device(*each))));
	}
}
