"""A pytest plugin that runs tests under `bnxt-re run`.

`plugin` picks the tests, and launches a `worker` process for each. The `fixtures` run in the worker.
"""
