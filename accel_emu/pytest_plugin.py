"""For users' tests: the fixture `emu`, and the option `--emu-backend`."""

import inspect
from collections.abc import Iterator

import pytest

import accel_emu as ae


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("accel-emu").addoption(
        "--emu-backend",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="the back end of the emu fixture (default: auto)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "emu(chips=1, spec=..., check=True): the emu fixture's Context"
    )
    if config.getoption("--emu-backend") == "cuda":
        try:
            ae.Context(backend="cuda")
        except ae.BackendError as error:
            raise pytest.UsageError(f"--emu-backend=cuda: {error.message}") from None


@pytest.fixture
def emu(request: pytest.FixtureRequest) -> "Iterator[ae.Context]":
    """A fresh context, with checks on. `@pytest.mark.emu(chips=4)` gives it other arguments."""
    options = {"backend": request.config.getoption("--emu-backend")}
    for marker in reversed(list(request.node.iter_markers("emu"))):  # the closest has the last word
        options |= inspect.signature(ae.Context).bind(*marker.args, **marker.kwargs).arguments
    yield (ctx := ae.Context(**options))
    ctx.synchronize()  # raises what a GPU has found since the last wait
