/* A plug-in for host.c, with the cases' harness inside it. */
#include "harness.h"

#include <rdma/rdma_cma.h>

static int devices_at_load;
static struct ibv_pd *(*volatile alloc_pd)(struct ibv_context *) = ibv_alloc_pd;

/* The host has one too. */
const char *whose(void)
{
	return "the plug-in's";
}

__attribute__((constructor)) static void count_devices(void)
{
	struct ibv_device **list = ibv_get_device_list(&devices_at_load);

	if (devices_at_load)
		ibv_close_device(ibv_open_device(list[0]));
	ibv_free_device_list(list);
}

/* The context is the host's, or null. */
const char *run_plugin(struct ibv_context *hosts)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;

	EQUAL(devices_at_load, 1);
	OK(access("/sys/class/infiniband/bnxt_re0", F_OK));
	if (hosts)
		OK(ibv_dealloc_pd(MADE(alloc_pd(hosts))));
	rc_pair();
	exchange(1, 0);
	OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(id, (struct sockaddr *)&address));
	OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(id->verbs))));
	OK(rdma_destroy_id(id));
	return whose();
}
