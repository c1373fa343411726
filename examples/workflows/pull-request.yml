# Checks a pull request's kernels with no GPU, and compares their costs with the base branch's.
name: kernels

on: pull_request

permissions:
  contents: read

concurrency:
  group: kernels-${{ github.ref }}
  cancel-in-progress: true

env:
  TARGET: suites # the file or folder that declares your ops
  TRITON_CACHE_DIR: ${{ github.workspace }}/triton-cache

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Install the project, with kernelgauge among its dependencies
        run: pip install .
      - run: kernelgauge check "$TARGET" --device cpu --bundles bundles
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: bundles
          path: bundles
          if-no-files-found: ignore

  # Both sides are measured in one job, so that they share a machine and its libraries.
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          path: new
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: triton-cache
          key: triton-${{ github.sha }}
          restore-keys: triton-
      - name: Measure the pull request
        working-directory: new
        # Exit codes 1 and 3 are in the run file, and `compare` says whether they are new.
        run: |
          pip install .
          kernelgauge bench "$TARGET" --device cpu --out ../new.json || [[ $? == [13] ]]
      - name: Measure the base branch
        working-directory: base
        run: |
          pip install --force-reinstall --no-deps .
          kernelgauge bench "$TARGET" --device cpu --out ../base.json || [[ $? == [13] ]]
      - run: kernelgauge compare base.json new.json --out report
      - name: Show the report on the run's page
        if: ${{ !cancelled() && hashFiles('report/report.md') != '' }}
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report
          if-no-files-found: ignore
