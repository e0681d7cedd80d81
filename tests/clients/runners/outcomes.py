"""Tests that end in every way, for the pytest plugin to report. Many fail on purpose."""

import os
import signal
import subprocess
import sys
import time
import unittest

import pytest
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD

rdma = pytest.mark.bnxt_re
RPING = "rping -s & until rdma resource show cm_id | grep -q LISTEN; do :; done; rping -c -C 2 -a 127.0.0.1"


@pytest.fixture(scope="module")
def pid_at_setup():
    return os.getpid()


def test_unmarked(pid_at_setup):
    assert "BNXT_RE_COUNTERS" not in os.environ


@rdma(devices=2)
class TestMarkers:
    @rdma(profile="thor2")
    @pytest.mark.parametrize("text", ["a::b [c] $(d)"])
    def test_combined(self, text, pid_at_setup, request):
        assert [device.name for device in get_device_list()] == [b"bnxt_re0", b"bnxt_re1"]
        assert (os.environ["BNXT_RE_PROFILE"], pid_at_setup) == ("thor2", os.getpid())
        assert request.config.getoption("verbose") == 1

    @rdma(devices=3)
    @pytest.mark.skipif("BNXT_RE_COUNTERS" not in os.environ, reason="only the worker can tell")
    def test_overridden(self):
        assert len(get_device_list()) == 3


@rdma
class TestUnittest(unittest.TestCase):
    def test_unittest(self):
        self.assertEqual(len(get_device_list()), 1)


@pytest.mark.parametrize("turn", [1, 2])
def test_private(turn, rdma_faults, rdma_counters):
    assert rdma_counters()["total"]["served"]["reads"] == 0
    subprocess.run(RPING, shell=True, check=True)
    assert rdma_counters()["total"]["served"]["reads"] == 2
    rdma_faults.inject("port=down")
    assert Context(name="bnxt_re0").query_port(1).state == 1


def test_hosts(rdma_hosts, rdma_faults):
    assert [host.addresses for host in rdma_hosts] == [["198.18.0.1"], ["198.18.0.2"]]
    shell = rdma_hosts[1].start(["sh", "-c", "hostname; exec sleep 100"], stdout=subprocess.PIPE)
    assert shell.stdout.readline() == b"host1\n"
    rdma_faults.inject("power=off host=host1")
    assert shell.wait() == -signal.SIGKILL
    rdma_faults.clear()
    assert rdma_hosts[1].run(["sh", "-c", "exit 3"], check=False).returncode == 3


@rdma
def test_explained():
    print("the test's own words", file=sys.stderr)
    # Remote write without local write.
    MR(PD(Context(name="bnxt_re0")), 8, 2)


@rdma(require_rdma=True)
def test_no_traffic():
    Context(name="bnxt_re0")


@rdma(require_rdma=True)
def test_skipped():
    pytest.skip("not today")


@rdma
@pytest.mark.xfail(reason="known", raises=KeyError)
def test_expected():
    raise KeyError


@rdma(timeout="4s")
def test_hang():
    time.sleep(100)


@rdma
def test_crash():
    os.kill(os.getpid(), signal.SIGKILL)


@rdma
def test_early_exit():
    os._exit(0)


@pytest.fixture
def broken_teardown():
    yield
    raise OSError("in teardown")


@rdma
def test_teardown(broken_teardown):
    assert get_device_list()


def test_typo_in_rule(rdma_faults):
    rdma_faults.inject("port=down device=bnxt_re7")


@rdma(host=2)
def test_typo_in_marker():
    assert get_device_list()
