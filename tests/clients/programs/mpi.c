/* Point-to-point, collective and one-sided MPI, with every word checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

static void expect(long found, long wanted, const char *what)
{
	if (found != wanted) {
		fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, found, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static long word(int from, int index)
{
	return 1000003L * (from + 1) + index;
}

static long *words(int count)
{
	long *data = malloc(count * sizeof(long));
	for (int i = 0; i < count; i++)
		data[i] = word(rank, i);
	return data;
}

/* The buffers are freed each time, so the registration cache sees memory go. */
static void exchange(int count)
{
	int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
	long *out = words(count * ranks), *in = calloc(count * ranks, sizeof(long));

	MPI_Sendrecv(out, count, MPI_LONG, right, 0, in, count, MPI_LONG, left, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);
	for (int i = 0; i < count; i++)
		expect(in[i], word(left, i), "sendrecv");

	MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
	for (int i = 0; i < count * ranks; i++)
		expect(in[i], word(i / count, rank * count + i % count), "alltoall");

	MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect(in[i], ranks * (word(0, i) + word(ranks - 1, i)) / 2, "allreduce");
	free(out);
	free(in);
}

static void one_sided(int count)
{
	int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
	long *out = words(count), *in = calloc(count, sizeof(long));
	long *exposed = calloc(count, sizeof(long));
	MPI_Win window;

	MPI_Win_create(exposed, count * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD,
		       &window);
	MPI_Win_fence(0, window);
	MPI_Put(out, count, MPI_LONG, right, 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	MPI_Get(in, count, MPI_LONG, right, 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	for (int i = 0; i < count; i++) {
		expect(exposed[i], word(left, i), "put");
		expect(in[i], word(rank, i), "get");
	}
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= 1 << 18; count *= 8)
		exchange(count);
	one_sided(1 << 14);
	MPI_Finalize();
	printf("rank %d of %d is right\n", rank, ranks);
	return 0;
}
