/* Loads plugin.c with RTLD_DEEPBIND. With -DWITH_VERBS, it has libibverbs and a device already. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

const char *whose(void)
{
	return "the host's";
}

int main(void)
{
	struct ibv_context *context = NULL;

#ifdef WITH_VERBS
	context = ibv_open_device(ibv_get_device_list(NULL)[0]);
#endif
	void *plugin = dlopen("./plugin", RTLD_LAZY | RTLD_DEEPBIND);

	if (!plugin)
		return puts(dlerror()), 1;
	const char *(*run)(struct ibv_context *) = dlsym(plugin, "run_plugin");

	puts(run(context));
	return dlclose(plugin);
}
