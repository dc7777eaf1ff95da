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

        benchmark.group = group
        benchmark.pedantic(finished, rounds=ROUNDS, iterations=repeats, warmup_rounds=1)
        mine = best(ours, repeats)
        times = {name: best(work, repeats) for name, work in peers.items()}
        copy_time = copy and best(copy, repeats)
        benchmark.extra_info.update(ours=mine, copy=copy_time, **times)
        REPORT.rows.append(Row(group, case, mine, times, copy_time, target))

    return compare


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ratios")
    for line in REPORT.lines():
        terminalreporter.write_line(line)
