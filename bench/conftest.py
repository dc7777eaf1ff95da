import pytest

from measure import BACKEND, ROUNDS, Report, Row, best

REPORT = Report()


@pytest.fixture
def report():
    return REPORT


@pytest.fixture
def compare(benchmark):
    """Times our work beside its peers and a plain copy, and adds a row to the table."""

    def compare(group, case, ours, peers, copy=None, target=None, repeats=1):
        def finished():
            ours()
            BACKEND.synchronize()

        if not benchmark.group:  # a test may compare one piece of work twice
            benchmark.group = group
            benchmark.pedantic(finished, rounds=ROUNDS, iterations=repeats, warmup_rounds=1)
        times = best({"ours": ours, **({"copy": copy} if copy else {}), **peers}, repeats)
        benchmark.extra_info.update(times)
        REPORT.rows.append(
            Row(group, case, times.pop("ours"), times.pop("copy", None), times, target)
        )

    return compare


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ratios")
    for line in REPORT.lines():
        terminalreporter.write_line(line)
