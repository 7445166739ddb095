"""The parts of the harness that need no btrlog."""

import unittest
from pathlib import Path

from harness.cases import amplification, footprint, stores
from harness.cluster import merge
from harness.process import BenchError, Process, run
from harness.rig import Runs, summarise
from harness.table import Result, Row, markdown


class Figures(unittest.TestCase):
    def test_a_figure_is_the_median_of_its_runs(self) -> None:
        runs = Runs([{"x": 9}, {"x": 1}, {"x": 2}])
        self.assertEqual((runs["x"], runs.worst("x"), runs.typical("x")), (2, 9, {"x": 2}))
        self.assertEqual(summarise(list(range(200)), 2), {"p50_us": 100, "p99_us": 198, "ops_per_s": 100})

    def test_a_target_is_judged_before_rounding(self) -> None:
        table = markdown(Result([Row("a", 1101, "b", 1000).at_most(1.1), Row("c", 8, "d", 10).at_least(0.8)]))
        self.assertIn("| a | 1,101 | b | 1,000 | 1.10 | ratio at most 1.1 | **no** |", table)
        self.assertIn("| c | 8 | d | 10 | 0.80 | ratio at least 0.8 | yes |", table)
        self.assertFalse(Row("a", 1, "b", 0).at_most(5).is_met)

    def test_each_target_of_the_stores_can_be_missed(self) -> None:
        def verdicts(rates: dict[str, float], bucket_us: float) -> list[bool | None]:
            rows = {name: Runs([{"ops_per_s": rate}]) for name, rate in {"chain-1": 10, **rates}.items()}
            for suffix in ("", "-high"):
                rows[f"open-chain{suffix}"] = Runs([{"p50_us": 90}])
                rows[f"open-bucket{suffix}"] = Runs([{"p50_us": bucket_us}])
            return [row.is_met for row in stores.targets(rows)]

        self.assertEqual(verdicts({"cas": 11, "chain-64": 500, "bucket-16": 80}, 89), [True] * 5)
        self.assertEqual(verdicts({"cas": 12, "chain-64": 499, "bucket-16": 79}, 90), [False] * 5)

    def test_each_target_of_write_amplification_can_be_missed(self) -> None:
        def verdicts(paper: float, adaptive: float, log: float) -> list[bool]:
            others = dict.fromkeys(("logical_wa", "logical_log_wa", "space_amp", "compressed_space_amp"), 1.0)
            data = {"full-page": 20, "paper": paper, "adaptive": adaptive}
            rows = amplification.targets({name: {"data_wa": it, "log_wa": log, **others} for name, it in data.items()})
            return [row.is_met for row in rows if row.is_met is not None]

        self.assertEqual(verdicts(7, 5.5, 1), [True] * 3)
        self.assertEqual(verdicts(7.01, 5.51, 1.01), [False] * 3)

    def test_each_target_on_an_ordinary_disk_can_be_missed(self) -> None:
        def state(written: float, space: float = 1, error: float = 0) -> dict[str, object]:
            others = dict.fromkeys(("space_amp", "logical_log_wa", "peak_log_space_amp"), 1.0)
            halves = [{"logical_wa": written}, {"logical_wa": written + error}]
            counts = {"logical_wa": written, "kernel_wa": written + error, "halves": halves}
            return {**counts, "peak_space_amp": space, **others}

        def opened(factor: int, open_ms: float, outside: int) -> Runs:
            return Runs([{"records": 100 * factor, "pages": factor, "open_ms": open_ms, "outside_bytes": outside}])

        def verdicts(rows: list[Row]) -> list[bool]:
            return [row.is_met for row in rows if row.is_met is not None]

        self.assertEqual(verdicts(footprint.steady_rows(state(4.5, 1.2), state(5))), [True] * 5)
        self.assertEqual(verdicts(footprint.steady_rows(state(4.6, 1.3, 1), state(5, 1, 1))), [False] * 5)
        self.assertFalse(footprint.steady_rows(state(4), state(4))[0].is_met)
        met = footprint.growth_rows([state(4), state(5)], [opened(1, 1, 0), opened(10, 10, 576)])
        missed = footprint.growth_rows([state(4, 1, 1), state(5.1, 1, 1)], [opened(1, 1, 0), opened(10, 11, 577)])
        self.assertEqual((verdicts(met), verdicts(missed)), ([True] * 5, [False] * 5))


class Processes(unittest.TestCase):
    def test_a_case_overrides_the_options_of_the_user(self) -> None:
        merged = merge(["--io", "auto", "--pin", "--zone=b", "--spin", "1ms"], ["--io", "uring", "--zone", "a"])
        self.assertEqual(merged, ["--io", "uring", "--zone", "a", "--pin", "--spin", "1ms"])

    def test_a_process_ends_with_its_block(self) -> None:
        with self.assertRaises(KeyboardInterrupt), Process(["sleep", 600]) as process:
            raise KeyboardInterrupt
        self.assertFalse(Path(f"/proc/{process.pid}").exists())

    def test_a_failure_shows_what_the_process_said(self) -> None:
        with self.assertRaisesRegex(BenchError, "sh exited with 3: sorry"):
            run(["sh", "-c", "echo sorry >&2; exit 3"])
