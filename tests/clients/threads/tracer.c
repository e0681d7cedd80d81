/* A preloaded library that shows the calls of one verb. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

void *ibv_get_device_list(int *count)
{
	void *(*next)(int *) = dlsym(RTLD_NEXT, __func__);

	fprintf(stderr, "traced %s\n", __func__);
	return next(count);
}
