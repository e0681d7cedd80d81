// Unmaps the registered half of a locked mapping. The other half must stay locked.
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void)
{
	size_t half = getpagesize();
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	char *pages = mmap(NULL, 2 * half, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	assert(pd && pages != MAP_FAILED && !mlock(pages, 2 * half));
	assert(ibv_reg_mr(pd, pages, half, IBV_ACCESS_LOCAL_WRITE));
	assert(!munmap(pages, half));
	// Linux refuses to invalidate a locked page.
	assert(msync(pages + half, half, MS_ASYNC | MS_INVALIDATE) == -1 && errno == EBUSY);
	return 0;
}
