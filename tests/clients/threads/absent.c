/* Looks for a function that rdma-core 44 lacks, in each way, and prints how many found it. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>

__attribute__((weak)) int ibv_query_port_speed(struct ibv_context *, uint32_t, uint64_t *);

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	void *handles[] = { RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_NOW) };
	uint64_t speed;
	int count = 0;

	for (int i = 0; i < 3; i++) {
		assert(dlsym(handles[i], "ibv_alloc_pd") && !dlerror());
		void *found = dlsym(handles[i], "ibv_alloc_buf");

		assert(!found == !!dlerror());
		count += !!found;
	}
	count += !!dlvsym(RTLD_DEFAULT, "ibv_alloc_buf", "IBVERBS_1.17");
	printf("found %d, errno %d\n", count, ibv_query_port_speed(context, 1, &speed));
	return 0;
}
