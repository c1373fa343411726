"""How a call is shared out, with small scripts in place of the real pieces."""

import os
import time
from pathlib import Path

import pytest
from first_run import turns
from first_run.plan import INPUT, OPS, STAGES, TWINS, Piece, Plan
from first_run.progress import Progress
from first_run.records import RESULT, Attempt, CallInfo, Outcome, Setting
from first_run.rounds import Rounds

HANGS = "import time; print('so far'); time.sleep(600)"


def piece(name, code="pass", **options):
    return Piece(name, ["-S", "-c", code, Path(RESULT), Path(INPUT)], **options)


def new_call(progress, code="code"):
    progress.calls.append(CallInfo("noon", code, "", Setting.CARD, {}))
    return progress


@pytest.fixture
def spend(tmp_path_factory):
    def run(pieces, progress=None, jobs=1, limit_s=600, on_attempt=lambda rounds: None):
        progress, now = progress or new_call(Progress()), time.monotonic()
        environment = {**os.environ, "PYTHONPATH": str(Path(turns.__file__).parents[1])}
        folder, span = tmp_path_factory.mktemp("call"), (now, now + limit_s)
        rounds = Rounds(
            pieces, progress, environment, folder, jobs, span, lambda _: on_attempt(rounds)
        )
        rounds.run()
        return progress

    return run


def order_of(progress):
    return [attempt.piece for attempt in progress.attempts]


def test_timing_starts_once_all_untimed_work_has_ended_and_is_alone(spend, tmp_path):
    log = tmp_path / "events"

    def say(word):
        return f"open({str(log)!r}, 'a').write('{word} '); import time; time.sleep(0.2); "

    waits = "from first_run import turns; turns.wait_for_turn(); "
    timed = say("untimed") + waits + say("start") + say("end")
    pieces = [piece(f"times-{at}", timed, alone_s=1) for at in range(2)]
    progress = spend([*pieces, piece("values-0", say("untimed") * 3)], jobs=3)
    assert log.read_text().split() == ["untimed"] * 5 + ["start", "end"] * 2
    assert {attempt.outcome for attempt in progress.attempts} == {Outcome.PASSED}


def test_a_piece_that_ends_its_turn_goes_on_beside_the_next(spend, tmp_path):
    waits = "from first_run import turns; import os, time; turns.wait_for_turn()\n"
    sign = repr(str(tmp_path / "sign"))
    first = f"{waits}turns.end_turn()\nwhile not os.path.exists({sign}): time.sleep(0.01)"
    pieces = [piece("times-next", f"{waits}open({sign}, 'w')", alone_s=1)]
    progress = spend([*pieces, piece("times-first", first, alone_s=2)], limit_s=60)
    assert [attempt.outcome for attempt in progress.attempts] == [Outcome.PASSED] * 2


def test_a_slow_piece_starves_no_other_and_keeps_what_it_has(spend):
    def stop_after_both(rounds):
        rounds.is_interrupted = len(progress.attempts) == 2

    progress = new_call(Progress())
    pieces = [piece("values-slow", HANGS, share=0.003), piece("values-quick")]
    spend(pieces, progress, on_attempt=stop_after_both)
    assert [attempt.outcome for attempt in progress.attempts] == [Outcome.STOPPED, Outcome.PASSED]
    assert progress.is_left("values-slow")


def test_a_piece_is_given_up_after_two_full_shares_but_not_when_cut_short():
    progress = new_call(Progress())
    for outcome in (Outcome.CUT_SHORT, Outcome.CUT_SHORT, Outcome.STOPPED, Outcome.STOPPED):
        assert progress.is_left("slow")
        progress.attempts.append(Attempt("slow", 0, outcome, 1.0, "slow"))
    assert not progress.is_left("slow")


def test_the_limit_ends_the_call_even_if_a_piece_ignores_it(spend, monkeypatch):
    for module in ("running", "rounds"):
        monkeypatch.setattr(f"first_run.{module}.GRACE_S", 0.1)
    deaf = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); {HANGS}"
    [attempt] = spend([piece("values-deaf", deaf)], limit_s=1.5).attempts
    assert not attempt.outcome.is_final


def test_stages_take_turns(spend):
    pieces = [piece(f"{stage}-{at}") for stage in ("twins", "first") for at in range(2)]
    assert order_of(spend(pieces, jobs=2))[:2] in (["twins-0", "first-0"], ["first-0", "twins-0"])


def test_exit_codes_and_results_are_recorded_and_handed_on(spend):
    writes = "import sys; open(sys.argv[1], 'w').write('7'); sys.exit(1)"
    reads = "import sys; print(open(sys.argv[2]).read()); sys.exit(3)"
    crashes = "import os; os.kill(os.getpid(), 9)"
    pieces = [piece("speed", reads, needs="bench"), piece("bench", writes)]
    progress = spend([*pieces, piece("tests", crashes, rank=1, alone_s=1, prepares=False)])
    seen = [(attempt.piece, attempt.outcome, attempt.lines) for attempt in progress.attempts]
    assert seen == [("bench", "failed", []), ("speed", "unchecked", ["7"]), ("tests", "error", [])]
    assert progress.files == {
        "results/bench.1/result.json": b"7",
        "results/speed.2/stdout.log": b"7\n",
    }


def test_after_a_change_of_code_what_passed_runs_last(spend):
    good, bad = piece("first-good"), piece("first-bad", "raise SystemExit(1)")
    progress = new_call(spend([good, bad]), "changed")
    spend([good, bad, piece("suites-new", rank=2)], progress)
    assert order_of(progress)[2:] == ["first-bad", "suites-new", "first-good"]


def test_the_first_round_of_a_real_call_has_all_that_the_first_call_owes(tmp_path):
    pieces = list(Plan(Setting.CARD, 16, tmp_path).pieces([*OPS, *TWINS]))
    assert {piece.stage for piece in pieces} == set(STAGES)
    assert set(OPS) == {file.stem for file in Path(__file__).parents[2].glob("suites/[a-z]*.py")}
    began = time.monotonic() - 30  # A cold machine may take this long to import torch.
    rounds = Rounds(pieces, new_call(Progress()), {}, tmp_path, 16, (began, began + 510), print)
    owed = {f"{stage}-{op}" for stage in ("times", "values", "first") for op in OPS}
    owed |= {f"twins-{twin}" for twin in TWINS} | {"do_bench-torch", f"do_bench-{OPS[0]}"}
    assert {piece.name for piece in rounds._next_round()} == owed


def test_the_tests_that_time_have_the_machine_alone_and_a_rehearsal_lists_some(tmp_path):
    def of_tests(setting):
        return [piece for piece in Plan(setting, 16, tmp_path).pieces([]) if piece.stage == "tests"]

    alone = {piece.name for piece in of_tests(Setting.CARD) if piece.alone_s}
    assert alone >= {"tests-bench", "tests-measure"}
    [listed] = of_tests(Setting.REHEARSAL)
    assert "--collect-only" in listed.arguments
