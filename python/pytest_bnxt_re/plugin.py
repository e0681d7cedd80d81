"""Replaces the body of each RDMA test with a launch of `bnxt-re run`, and reports its outcome.

The device is a preloaded library and a host is a set of namespaces, so a running process can get
neither. Each test therefore runs in a second pytest process, the worker.
"""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from . import worker
from .fixtures import OPTIONS, rdma_counters, rdma_faults, rdma_hosts  # noqa: F401

FIXTURES = {"rdma_counters", "rdma_faults", "rdma_hosts"}
TIMED_OUT = 124
# The worker's reports, and what the launcher has printed.
RESULT = pytest.StashKey[tuple[list[pytest.TestReport], str]]()


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "bnxt_re(**options): run the test under `bnxt-re run --private` with these options, "
        "such as hosts=2, devices=2, timeout='60s' or require_rdma=True",
    )


def used_fixtures(item):
    return FIXTURES.intersection(getattr(item, "fixturenames", ()))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not (item.get_closest_marker("bnxt_re") or used_fixtures(item)):
            continue
        if config.pluginmanager.has_plugin(worker.NAME):
            item.stash[OPTIONS] = options_of(item)
        else:
            delegate(item)


def delegate(item):
    """Leaves a test's fixtures, body and `skipif` conditions to a worker."""
    item.setup = item.teardown = lambda: None
    item.runtest = functools.partial(launch, item)
    if shutil.which("bnxt-re"):
        # A condition often asks whether there is a device, which only the worker can see.
        markers = item.iter_markers
        item.iter_markers = lambda name=None: iter(()) if name == "skipif" else markers(name)


def options_of(item):
    """The options of `bnxt-re run` for a test, as keywords. The closest marker wins."""
    options = {"private": True, "timeout": "5min"}
    if "rdma_hosts" in used_fixtures(item):
        options["hosts"] = 2
    for marker in reversed(list(item.iter_markers("bnxt_re"))):
        options.update(marker.kwargs)
    return options


def command_line(options):
    for name, values in options.items():
        option = "--" + name.replace("_", "-")
        for value in values if isinstance(values, (list, tuple)) else [values]:
            if value is True:
                yield option
            elif value is not False and value is not None:
                yield f"{option}={value}"


def launch(item):
    """Runs a test in a worker. It raises only for failures that the worker has not reported."""
    if any(marker.args for marker in item.iter_markers("bnxt_re")):
        pytest.fail("the marker bnxt_re takes only keywords, such as hosts=2", pytrace=False)
    if not shutil.which("bnxt-re"):
        pytest.fail("the command bnxt-re is not on the PATH", pytrace=False)
    config = item.config
    folder = config._tmp_path_factory.mktemp("bnxt-re")
    # With its own `--stats`, a run does not share the counters of one that encloses pytest.
    options = {"stats": folder / "stats.json", **options_of(item)}
    log, job = folder / "launcher.log", folder / "job.json"
    # The log gets the launcher's messages. The test's go to a copy of this process's stderr.
    with open(log, "wb") as messages, open(os.dup(2), "wb") as stderr:
        job.write_text(json.dumps(worker.describe(item, folder, stderr.fileno())))
        program = [sys.executable, worker.__file__, job]
        status = subprocess.call(
            ["bnxt-re", "run", *command_line(options), "--", *program],
            cwd=config.invocation_params.dir,
            stderr=messages,
            pass_fds=[stderr.fileno()],
        )
    reports, said = worker.read_reports(config, folder), log.read_text(errors="replace").rstrip()
    has_ended_well = status == 0 and any(report.when == "teardown" for report in reports)
    if not has_ended_well and all(report.passed for report in reports):
        pytest.fail(f"{describe_end(status)}\n{said}", pytrace=False)
    item.stash[RESULT] = reports, said


def describe_end(status):
    if status < 0:
        return f"the test's process was killed: {signal.strsignal(-status)}"
    if status == TIMED_OUT:
        return "the test timed out"
    if status == 0:
        return "the test's process exited before the test had ended"
    return f"`bnxt-re run` exited with {status}"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if call.when != "call" or RESULT not in item.stash:
        return
    reports, said = item.stash[RESULT]
    del item.stash[RESULT]
    failures = [it for it in reports if it.failed]
    skips = [it for it in reports if it.skipped]
    decisive = (failures or skips or [it for it in reports if it.when == "call"])[0]
    report.outcome, report.longrepr = decisive.outcome, decisive.longrepr
    if decisive.skipped and isinstance(decisive.longrepr, list):
        report.longrepr = tuple(decisive.longrepr)
    vars(report).pop("wasxfail", None)
    if hasattr(decisive, "wasxfail"):
        report.wasxfail = decisive.wasxfail
    item.user_properties.extend(map(tuple, reports[-1].user_properties))
    report.sections.extend(map(tuple, reports[-1].sections))
    report.sections.extend((f"Also failed in {it.when}", it.longreprtext) for it in failures[1:])
    if said and hasattr(report.longrepr, "addsection"):
        # Unlike the report's own sections, these reach JUnit XML.
        report.longrepr.addsection("bnxt-re", said)
    elif said:
        report.sections.append(("bnxt-re", said))
