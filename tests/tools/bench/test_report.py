from threadloader.tools.bench.compare import Result
from threadloader.tools.bench.measure import Speed
from threadloader.tools.bench.report import results_table, table


def test_a_table_is_aligned_markdown():
    assert table(["name", "n"], [["a", "1,000"], ["longer", "2"]]).splitlines() == [
        "| name   |     n |",
        "| ------ | ----: |",
        "| a      | 1,000 |",
        "| longer |     2 |",
    ]


def test_results_are_medians_with_the_range_of_the_ratio():
    results = {
        "slow": Result([Speed(rate, 0.4, 0.005) for rate in (100, 400, 400)], 700e6),
        "fast": Result([Speed(rate, 0.05, 0.0015) for rate in (300, 1000, 1600)], 500e6),
    }
    lines = results_table(results, baseline="slow").splitlines()[2:]
    assert [[cell.strip() for cell in line.strip("|").split("|")] for line in lines] == [
        ["slow", "400", "1", "400 ms", "5.00", "700 MB"],
        ["fast", "1,000", "3.00 (2.50-4.00)", "50 ms", "1.50", "500 MB"],
    ]
