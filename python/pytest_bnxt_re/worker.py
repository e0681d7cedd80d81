"""The pytest process that runs one test under the launcher, and writes its reports to a file."""

import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

NAME = "bnxt-re-worker"
REPORTS = "reports.jsonl"

# The worker gets the user's command line, but these jobs stay with the first process.
OVERRIDES = {
    "cacheclear": False,
    "lf": False,
    "stepwise": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
    # pytest-xdist
    "dist": "no",
    "numprocesses": 0,
    "tx": [],
}


def describe(item, folder, stderr):
    """What `main` needs to run a test."""
    config = item.config
    # Captured output would be lost in a crash or a timeout. The first process captures it instead.
    arguments = ["--capture=no", f"--rootdir={config.rootpath}"]
    if config.getoption("cov_source", None):
        arguments.append("--cov-append")
    return {
        "arguments": [*arguments, *map(str, config.invocation_params.args)],
        "file": str(item.path),
        "test": item.nodeid,
        "folder": str(folder),
        "stderr": stderr,
        "sys.path": list(map(str, sys.path)),
    }


def read_reports(config, folder):
    path = folder / REPORTS
    # A worker that was killed may have left part of a line.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    restore = config.hook.pytest_report_from_serializable
    return [restore(config=config, data=json.loads(line)) for line in lines]


def main(job):
    os.dup2(job["stderr"], 2)
    os.close(job["stderr"])
    # At a timeout, this shows where the test was.
    faulthandler.register(signal.SIGTERM, chain=True)
    sys.path[:] = job["sys.path"]
    import pytest

    class Worker:
        __name__ = NAME
        has_failed = False

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_cmdline_main(self, config):
            self.config = config
            vars(config.option).update(OVERRIDES, basetemp=Path(job["folder"], "tmp"))
            config.args = [job["file"]]
            yield

        @pytest.hookimpl(trylast=True)
        def pytest_configure(self):
            # pytest needs a terminal reporter, but only the first process's should be seen.
            plugins = self.config.pluginmanager
            if loud := plugins.get_plugin("terminalreporter"):
                plugins.unregister(loud)
                plugins.register(type(loud)(self.config, open(os.devnull, "w")), "terminalreporter")

        def pytest_collectreport(self, report):
            if report.failed:
                print(report.longreprtext, file=sys.stderr)

        @pytest.hookimpl(hookwrapper=True)
        def pytest_collection_modifyitems(self, items):
            yield
            items[:] = [item for item in items if item.nodeid == job["test"]][:1]
            if not items:
                raise pytest.UsageError(f"{job['test']} was not found when collected again")

        def pytest_runtest_logreport(self, report):
            self.has_failed |= report.failed
            data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
            with open(Path(job["folder"], REPORTS), "a") as reports:
                print(json.dumps(data, default=str), file=reports)

    worker = Worker()
    status = pytest.main(job["arguments"], plugins=[worker])
    # A verdict on the whole session, such as too little coverage, is the first process's to give.
    return int(worker.has_failed) if status == pytest.ExitCode.TESTS_FAILED else status


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_text())))
