/* Each of the stock provider's doorbells is a SIGBUS, whichever way a program handles that signal. */
#include "harness.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

sighandler_t bsd_signal(int number, sighandler_t handler);

static volatile sig_atomic_t calls;

static void on_signal(int number)
{
	calls++;
}

static void try_setter(sighandler_t (*set)(int, sighandler_t), sighandler_t after_a_call)
{
	int numbers[] = { SIGBUS, SIGSEGV, SIGUSR1 };

	rc_pair();
	for (size_t i = 0; i < COUNT(numbers); i++) {
		EQUAL(set(numbers[i], on_signal) == SIG_DFL, true);
		exchange(i, 0);
		EQUAL(calls, i);
		OK(raise(numbers[i]));
		EQUAL(calls, i + 1);
		EQUAL(set(numbers[i], SIG_DFL) == after_a_call, true);
		exchange(i, 0);
	}
}

#define SETTER(name, after_a_call)                                                                 \
	CASE(set_by_##name)                                                                        \
	{                                                                                          \
		try_setter(name, after_a_call);                                                    \
	}

SETTER(signal, on_signal)
SETTER(bsd_signal, on_signal)
SETTER(ssignal, on_signal)
SETTER(sigset, on_signal)
SETTER(sysv_signal, SIG_DFL)
/* This is what -std=c11 makes of signal(). */
SETTER(__sysv_signal, SIG_DFL)

CASE(ignored_or_blocked)
{
	rc_pair();
	OK(sigignore(SIGBUS));
	OK(raise(SIGBUS));
	OK(sighold(SIGBUS));
	sigset(SIGBUS, SIG_HOLD);
	sigblock(-1);
	sigsetmask(-1);
	exchange(1, 0);
}
