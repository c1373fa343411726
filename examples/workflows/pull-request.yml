# Checks the kernels that a pull request can reach, with no GPU, and compares their costs with its base's.
name: kernels

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: kernels-${{ github.ref }}
  cancel-in-progress: true

env:
  TARGET: suites # the file or folder that declares your ops

jobs:
  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # the merge commit, whose first parent is the base
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache/restore@v6
        with:
          path: ~/.triton/cache
          key: triton-${{ github.event.pull_request.base.sha }}
          restore-keys: triton-
      - name: Install the project, with kernelgauge among its dependencies
        run: pip install .
      - name: Check
        run: kernelgauge check "$TARGET" --device cpu --changed HEAD^ --bundles "$RUNNER_TEMP/out/bundles"
      # Both sides are measured in one job, so that they share a machine and its libraries.
      # Exit codes 1 and 3 are in the run file, and `compare` says whether they are new.
      - name: Measure the pull request
        run: |
          kernelgauge bench "$TARGET" --device cpu --changed HEAD^ \
            --out "$RUNNER_TEMP/out/new.json" || [[ $? == [13] ]]
      - name: Measure its base, if that has the target
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" HEAD^
          cd "$RUNNER_TEMP/base"
          if [[ -e $TARGET ]]; then
            pip install --force-reinstall --no-deps .
            kernelgauge bench "$TARGET" --device cpu --changed "$GITHUB_SHA" \
              --out "$RUNNER_TEMP/out/base.json" || [[ $? == [13] ]]
          fi
      - name: Compare, by the pull request's policy and waivers
        run: |
          out=$RUNNER_TEMP/out
          if [[ -e $out/base.json ]]; then
            kernelgauge compare "$out/base.json" "$out/new.json" --out "$out"
          else
            kernelgauge report "$out/new.json" --out "$out"
          fi
      - name: Show the report on the run's page
        if: ${{ !cancelled() }}
        run: '[[ ! -e $RUNNER_TEMP/out/report.md ]] || cat "$RUNNER_TEMP/out/report.md" >> "$GITHUB_STEP_SUMMARY"'
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: kernelgauge
          path: ${{ runner.temp }}/out
          if-no-files-found: ignore

  # A cache that a pull request saves serves no other, so the main branch saves it. This job also
  # runs every op, which catches what `--changed` cannot see.
  main:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache@v6
        with:
          path: ~/.triton/cache
          key: triton-${{ github.sha }}
          restore-keys: triton-
      - run: pip install .
      - run: kernelgauge check "$TARGET" --device cpu
      - run: kernelgauge bench "$TARGET" --device cpu --processes 1 || [[ $? == [13] ]]
