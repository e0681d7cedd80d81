/* Verdicts, and the runner that prints them. */
#include "private.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>

enum { NOTE = 512, EXIT_SKIP = 77 };

/* ---- Verdicts ---- */

/* Shared by the runner, which prints it, and every process of the case. */
static struct {
	atomic_flag taken;
	char text[NOTE];
} *note;
const char *speaker = "";

void fail(const char *format, ...)
{
	va_list args;

	if (atomic_flag_test_and_set(&note->taken)) {
		usleep(100000); /* lets the first reason be written out */
		_exit(EXIT_FAILURE);
	}
	char *rest = stpcpy(note->text, speaker);

	va_start(args, format);
	vsnprintf(rest, NOTE - strlen(speaker), format, args);
	va_end(args);
	exit(EXIT_FAILURE);
}

void skip_unless(bool supported)
{
	if (!supported)
		exit(EXIT_SKIP);
}

void equal(const char *what, int64_t got, int64_t expected)
{
	if (got != expected)
		fail("expected %s = %" PRId64 ", got %" PRId64, what, expected, got);
}

void refused(const char *what, bool was_refused)
{
	if (!was_refused)
		fail("expected %s to be refused, got success", what);
}

void *made(const char *what, void *object)
{
	if (!object || object == MAP_FAILED)
		fail("expected %s to succeed, got %s", what, strerror(errno));
	return object;
}

int64_t now_ms(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000LL + t.tv_nsec / 1000000;
}

/* ---- Runner ---- */

enum verdict { PASSED, FAILED, SKIPPED };

static struct test {
	const char *name;
	void (*body)(void);
	const char *file;
	int line;
} *tests;
static size_t test_count;

int time_limit_ms = 20000;

static void give_up(const char *what)
{
	fprintf(stderr, "semantics: %s: %s\n", what, strerror(errno));
	exit(2);
}

void add_case(const char *name, void (*body)(void), const char *file, int line)
{
	tests = reallocarray(tests, test_count + 1, sizeof(*tests));
	if (!tests)
		give_up("reallocarray");
	tests[test_count++] = (struct test){ name, body, file, line };
}

/* Each case gets a new one, which no straggler from an earlier case can write. */
static void renew_note(void)
{
	if (note)
		munmap(note, sizeof(*note));
	note = mmap(NULL, sizeof(*note), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (note == MAP_FAILED)
		give_up("mmap");
}

void die_with(pid_t parent)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		_exit(EXIT_FAILURE);
}

static enum verdict run_case(const struct test *test)
{
	int64_t deadline = now_ms() + time_limit_ms;
	pid_t runner = getpid();
	bool hung = false;
	int status = 0;

	renew_note();
	fflush(stdout);
	pid_t child = fork();

	if (child < 0)
		give_up("fork");
	if (child == 0) {
		die_with(runner);
		test->body();
		exit(EXIT_SUCCESS);
	}
	while (!hung && waitpid(child, &status, WNOHANG) == 0) {
		hung = now_ms() > deadline;
		usleep(5000);
	}
	if (hung) {
		kill(child, SIGKILL);
		waitpid(child, NULL, 0);
	}
	if (note->text[0]) {
		printf("FAIL %s: %s\n", test->name, note->text);
	} else if (hung) {
		printf("FAIL %s: expected an end within %d s, got a hang\n", test->name, time_limit_ms / 1000);
	} else if (WIFSIGNALED(status)) {
		printf("FAIL %s: expected a normal exit, got %s\n", test->name, strsignal(WTERMSIG(status)));
	} else if (WEXITSTATUS(status) == EXIT_SUCCESS) {
		printf("ok %s\n", test->name);
		return PASSED;
	} else if (WEXITSTATUS(status) == EXIT_SKIP) {
		printf("skip %s\n", test->name);
		return SKIPPED;
	} else {
		printf("FAIL %s: expected exit status 0, got %d\n", test->name, WEXITSTATUS(status));
	}
	return FAILED;
}

static const struct test *find(const char *name)
{
	for (size_t i = 0; i < test_count; i++)
		if (!strcmp(tests[i].name, name))
			return &tests[i];
	fprintf(stderr, "semantics: no case named %s\nusage: semantics [--list | CASE...]\n", name);
	exit(2);
}

static int by_place(const void *left, const void *right)
{
	const struct test *a = left, *b = right;
	int order = strcmp(a->file, b->file);

	return order ? order : a->line - b->line;
}

static void read_time_limit(void)
{
	const char *text = getenv("SEMANTICS_TIME_LIMIT");
	char *end;

	if (!text)
		return;
	long seconds = strtol(text, &end, 10);

	if (*end || seconds < 1 || seconds > 86400) {
		fprintf(stderr, "semantics: SEMANTICS_TIME_LIMIT takes 1 to 86400 seconds, not '%s'\n", text);
		exit(2);
	}
	time_limit_ms = seconds * 1000;
}

int main(int argc, char **argv)
{
	int counts[3] = { 0 };

	qsort(tests, test_count, sizeof(tests[0]), by_place);
	if (argc == 2 && !strcmp(argv[1], "--list")) {
		for (size_t i = 0; i < test_count; i++)
			puts(tests[i].name);
		return 0;
	}
	for (int i = 1; i < argc; i++)
		find(argv[i]);
	read_time_limit();
	for (size_t i = 0; i < (argc > 1 ? (size_t)argc - 1 : test_count); i++)
		counts[run_case(argc > 1 ? find(argv[i + 1]) : &tests[i])]++;
	printf("%d passed, %d failed, %d skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
	return counts[FAILED] != 0;
}
