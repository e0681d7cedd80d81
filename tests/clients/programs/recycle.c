/* MPI on buffers that keep coming back at the same addresses, as a registration cache fears. */
#define _GNU_SOURCE
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { WORDS = 32 * 1024, BYTES = WORDS * sizeof(long), ROUNDS = 3 };

static int rank;

/* Swaps the buffer's halves with the other rank's. No two calls send the same words. */
static long *exchange(long *buffer)
{
	static long serial;
	long base = ++serial * WORDS, *in = buffer + WORDS / 2;

	for (int i = 0; i < WORDS / 2; i++)
		buffer[i] = 2 * (base + i) + rank;
	MPI_Sendrecv(buffer, WORDS / 2, MPI_LONG, !rank, 0, in, WORDS / 2, MPI_LONG, !rank, 0,
		     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; i < WORDS / 2; i++)
		if (in[i] != 2 * (base + i) + !rank) {
			fprintf(stderr, "rank %d: exchange %ld has %ld at %d\n", rank, serial, in[i], i);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	return buffer;
}

static void use_the_heap(int mmap_threshold)
{
	mallopt(M_MMAP_THRESHOLD, mmap_threshold);
	for (int round = 0; round < ROUNDS; round++) {
		free(exchange(malloc(BYTES)));
		malloc_trim(0);
		free(exchange(realloc(exchange(malloc(BYTES)), 16 * BYTES)));
	}
}

static void use_mappings(void)
{
	int rights = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;

	for (int round = 0; round < ROUNDS; round++) {
		long *pages = exchange(mmap(NULL, BYTES, rights, flags, -1, 0));

		madvise(pages, BYTES, MADV_DONTNEED);
		exchange(pages);
		munmap(exchange(mremap(pages, BYTES, 16 * BYTES, MREMAP_MAYMOVE)), 16 * BYTES);
	}
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	use_the_heap(BYTES / 2);
	use_the_heap(32 * BYTES);
	use_mappings();
	MPI_Finalize();
	printf("rank %d of 2 is right\n", rank);
	return 0;
}
