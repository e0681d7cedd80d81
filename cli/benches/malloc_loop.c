/* A bare loop of malloc and free, for scripts/launcher-cost: malloc_loop BYTES COUNT
 *
 * If there is a device, it first registers other memory, so that the hooks have regions to search. */
#include <infiniband/verbs.h>
#include <malloc.h>
#include <stdlib.h>

enum { REGIONS = 64, PAGE = 4096 };

int main(int argc, char **argv)
{
	static char pages[REGIONS][PAGE];
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (argc != 3)
		return 2;
	if (devices && *devices) {
		struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*devices));

		for (int i = 0; i < REGIONS; i++)
			if (!ibv_reg_mr(pd, pages[i], PAGE, IBV_ACCESS_LOCAL_WRITE))
				return 1;
	}
	/* glibc would otherwise raise it, and then stop unmapping large blocks. */
	mallopt(M_MMAP_THRESHOLD, 128 << 10);
	for (size_t bytes = atol(argv[1]), left = atol(argv[2]); left; left--) {
		void *volatile block = malloc(bytes);

		free(block);
	}
}
