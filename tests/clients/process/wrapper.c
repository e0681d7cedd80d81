/* A preloaded library that ends the process if ours calls what it wraps. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *next(const char *name, void *return_address)
{
	Dl_info caller;

	if (dladdr(return_address, &caller) && strstr(caller.dli_fname, "bnxt-re-preload"))
		abort();
	return dlsym(RTLD_NEXT, name);
}

/* The name in C is another, so that no header's declaration is contradicted. */
#define WRAP(name)                                                                                 \
	long wrapped_##name(long, long, long, long, long, long) __asm__(#name);                    \
	long wrapped_##name(long a, long b, long c, long d, long e, long f)                        \
	{                                                                                          \
		long (*real)(long, long, long, long, long, long) =                                 \
			next(#name, __builtin_return_address(0));                                  \
		return real(a, b, c, d, e, f);                                                     \
	}

WRAP(socket) WRAP(socketpair) WRAP(bind) WRAP(listen) WRAP(accept4) WRAP(connect) WRAP(getsockopt)
WRAP(send) WRAP(sendmsg) WRAP(recv) WRAP(recvmsg) WRAP(poll) WRAP(epoll_ctl) WRAP(epoll_wait)
WRAP(read) WRAP(write) WRAP(pread64) WRAP(pwrite64) WRAP(open64) WRAP(close) WRAP(fcntl)
WRAP(mmap64) WRAP(munmap) WRAP(clock_gettime) WRAP(geteuid) WRAP(mkdir) WRAP(unlink)
