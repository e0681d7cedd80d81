/* OpenSHMEM around a ring: what precedes a fence must be in place before the flag that follows it. */
#include <shmem.h>
#include <stdio.h>
#include <string.h>

enum { ROUNDS = 12, MOST = 1 << 17, ADDS = 8 };
enum flag { PUT, ADD_64, ADD_32, FLAGS };

static struct {
	long data[MOST], sum, flag;
	int small_sum, small_flag;
} *heap;
static long source[MOST];

static void expect(const char *what, int round, long found, long wanted)
{
	if (found != wanted) {
		printf("PE %d, round %d: %s is %ld, not %ld\n", shmem_my_pe(), round, what, found, wanted);
		shmem_global_exit(1);
	}
}

static void raise_flag(enum flag flag, int pe)
{
	if (flag == PUT)
		shmem_long_p(&heap->flag, 1, pe);
	else if (flag == ADD_64)
		shmem_long_atomic_inc(&heap->flag, pe);
	else
		shmem_int_atomic_inc(&heap->small_flag, pe);
}

static void await_flag(enum flag flag)
{
	if (flag == ADD_32)
		shmem_int_wait_until(&heap->small_flag, SHMEM_CMP_EQ, 1);
	else
		shmem_long_wait_until(&heap->flag, SHMEM_CMP_EQ, 1);
	heap->flag = heap->small_flag = 0;
}

int main(void)
{
	static const int counts[] = { 1, 100, 5000, MOST };

	shmem_init();
	int own = shmem_my_pe(), size = shmem_n_pes();
	int next = (own + 1) % size, previous = (own + size - 1) % size;
	heap = shmem_malloc(sizeof *heap);
	memset(heap, 0, sizeof *heap);
	shmem_barrier_all();

	for (int round = 1; round <= ROUNDS; round++) {
		int count = counts[round % 4];
		for (int i = 0; i < count; i++)
			source[i] = round * 1000000L + i + own;
		shmem_long_put_nbi(heap->data, source, count, next);
		for (int i = 0; i < ADDS; i++) {
			shmem_long_atomic_add(&heap->sum, 1, next);
			shmem_int_atomic_add(&heap->small_sum, 1, next);
		}
		shmem_fence();
		raise_flag(round % FLAGS, next);

		await_flag(round % FLAGS);
		expect("the 64-bit sum", round, heap->sum, round * ADDS);
		expect("the 32-bit sum", round, heap->small_sum, round * ADDS);
		for (int i = count - 1; i >= 0; i--)
			expect("an element", round, heap->data[i], round * 1000000L + i + previous);
		shmem_barrier_all();

		expect("a get", round, shmem_long_g(&heap->data[0], next), round * 1000000L + own);
		shmem_barrier_all();
	}
	printf("PE %d of %d is right\n", own, size);
	shmem_finalize();
	return 0;
}
