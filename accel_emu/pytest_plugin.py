"""For users' tests: the fixture `emu`, and the option `--emu-backend`."""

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


@pytest.fixture
def emu(request: pytest.FixtureRequest) -> Iterator[ae.Context]:
    """A fresh context, with checks on. `@pytest.mark.emu(chips=4)` gives it other arguments."""
    marker = request.node.get_closest_marker("emu") or pytest.mark.emu
    options = {"backend": request.config.getoption("--emu-backend"), **marker.kwargs}
    yield (ctx := ae.Context(*marker.args, **options))
    ctx.synchronize()  # raises what a GPU has found since the last wait
