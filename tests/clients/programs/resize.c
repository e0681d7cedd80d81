// Allocates, resizes and frees blocks with a device open.
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	assert(context);
	for (size_t size = 1; size < 3000; size++)
		free(realloc(malloc(size), 2 * size));
	assert(!ibv_close_device(context));
	ibv_free_device_list(devices);
	puts("done");
	return 0;
}
