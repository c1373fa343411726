from checking import HEADER
from locations import INPUTS

DECLARATIONS = (
    HEADER
    + """
SPEC = dict(reference=lambda x: x * 2, params={"n": kg.size(1, 9)})

@kg.op(kernel=lambda x: x + x, **SPEC)
def good(make, n):
    return {"x": make.tensor(n)}

for name, options in {
    "bad": {},
    "expected": {"known": [kg.known("a reason")]},
    "elsewhere": {"devices": ["cuda"]},
}.items():
    kg.op(name=name, kernel=lambda x: x * 3, dtypes=["float32"], **SPEC, **options)(good.builder)
"""
)


def test_declarations_are_tests_with_no_conftest(pytester):
    pytester.makepyfile(
        my_ops=DECLARATIONS,
        test_importer="from my_ops import good\ndef test_plain(): assert good.name == 'good'",
        a_script="raise SystemExit",
    )
    result = pytester.runpytest_subprocess("--kg-examples=4", "--kg-device=cpu", "-v")
    result.assert_outcomes(passed=4, failed=1, xfailed=1, skipped=1)
    result.stdout.fnmatch_lines(["my_ops.py::good?bfloat16? PASSED*", "*kernelgauge repro *.kgb"])
    result.stdout.no_fnmatch_line("*Traceback*")


def test_a_kernel_that_exits_cannot_turn_a_failing_run_green(pytester):
    file = INPUTS / "verdicts/exit_zero.py"
    result = pytester.runpytest_subprocess(pytester.makepyfile(ops=file.read_text()))
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*crash: the kernel crashed: the process ended with exit code 0"])


def test_the_defaults_of_pyproject_hold_and_so_do_fixtures(pytester):
    pytester.makepyprojecttoml('[tool.kernelgauge]\ndtype = "fp32"\nexamples = 3\ndevice = "cpu"')
    kernel = "lambda x: x * (FACTOR if x.dtype == torch.float32 else 9)"
    fixture = """
import pytest
FACTOR = 5

@pytest.fixture(autouse=True)
def mend(monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 2)
"""
    good = DECLARATIONS.partition("for name")[0].replace("lambda x: x + x", kernel)
    pytester.makepyfile(ops=good + fixture)
    pytester.runpytest_subprocess().assert_outcomes(passed=1, skipped=2)


def test_under_pdb_the_kernel_runs_in_pytests_own_process(pytester):
    kernel = "lambda x, pid=os.getpid(): x * (2 if os.getpid() == pid else 3)"
    pytester.makepyfile(
        ops=DECLARATIONS.partition("for name")[0].replace("lambda x: x + x", kernel)
    )
    pytester.runpytest_subprocess("--pdb", "--kg-examples=2").assert_outcomes(passed=3)
