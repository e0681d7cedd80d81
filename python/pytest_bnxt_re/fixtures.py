"""The fixtures. Each is a thin layer over a subcommand of `bnxt-re`."""

import json
import os
import subprocess

import pytest

# A test's options of `bnxt-re run`. Only the worker's test has them.
OPTIONS = pytest.StashKey[dict]()


def command(*arguments):
    """Runs `bnxt-re` and returns its output. An error fails the test."""
    __tracebackhide__ = True
    done = subprocess.run(["bnxt-re", *arguments], check=False, capture_output=True, text=True)
    if done.returncode != 0:
        pytest.fail(done.stdout + done.stderr)
    return done.stdout


def run_options(request):
    if OPTIONS not in request.node.stash:
        pytest.fail(f"to request {request.fixturename} dynamically, mark the test with bnxt_re")
    return request.node.stash[OPTIONS]


class Host:
    """A host of the test's cluster."""

    def __init__(self, number, devices):
        self.name = f"host{number}"
        self.addresses = [f"198.18.{device}.{number + 1}" for device in range(devices)]
        self._started = []

    def __repr__(self):
        return f"<Host {self.name}>"

    def _command(self, argv, options):
        if isinstance(argv, (str, bytes)) or options.get("shell"):
            raise TypeError('give a list of arguments; for a shell, ["sh", "-c", line]')
        return ["bnxt-re", "on", self.name, "--", *argv]

    def run(self, argv, *, check=True, **options):
        """`subprocess.run` on this host. By default a failure raises."""
        __tracebackhide__ = True
        return subprocess.run(self._command(argv, options), check=check, **options)

    def start(self, argv, **options):
        """`subprocess.Popen` on this host. The process is killed when the test ends."""
        self._started.append(subprocess.Popen(self._command(argv, options), **options))
        return self._started[-1]

    def _kill_started(self):
        for process in self._started:
            with process:
                process.kill()


class Faults:
    """The fault rules of the test's fabric or cluster."""

    def inject(self, rule):
        """Applies a rule, such as "port=down device=bnxt_re1 for=2s"."""
        __tracebackhide__ = True
        command("fault", "--", rule)

    def clear(self):
        """Forgets every rule, and ends the conditions that they have caused."""
        __tracebackhide__ = True
        command("fault", "--clear")


@pytest.fixture
def rdma_hosts(request):
    """The hosts of the test's cluster. The test runs on the first."""
    count = run_options(request).get("hosts")
    if not count:
        pytest.fail("rdma_hosts needs a cluster: mark the test with bnxt_re(hosts=N)")
    hosts = [Host(number, int(os.environ["BNXT_RE_DEVICES"])) for number in range(int(count))]
    yield hosts
    for host in hosts:
        host._kill_started()


@pytest.fixture
def rdma_faults(request):
    """Injects and clears faults."""
    run_options(request)
    return Faults()


@pytest.fixture
def rdma_counters(request):
    """A function that returns the test's counters so far, in the form of `bnxt-re run --stats`."""
    run_options(request)
    return lambda: json.loads(command("stats"))
