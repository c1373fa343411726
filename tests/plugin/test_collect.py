from checking import HEADER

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
