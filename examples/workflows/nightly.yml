# Checks and times the kernels on GPUs, in shards, and keeps every run on a branch of its own.
name: kernels nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: kernels-nightly

env:
  TARGET: suites # the file or folder that declares your ops
  HISTORY_BRANCH: kernelgauge-history

jobs:
  measure:
    runs-on: [self-hosted, linux] # add the label of one kind of GPU
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the project, with kernelgauge among its dependencies
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install .
      - name: Check and measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        # Exit codes 1 and 3 are in the run file, and the report job gives the verdict.
        run: |
          kernelgauge run "$TARGET" --device cuda --shard "$SHARD" \
            --history "$RUNNER_TEMP/runs" --out report || [[ $? == [13] ]]
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: run-${{ matrix.shard }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/runs
          if-no-files-found: error
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: bundles-${{ matrix.shard }}-${{ github.run_attempt }}
          path: report/bundles
          if-no-files-found: ignore

  report:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install .
      - uses: actions/download-artifact@v8
        with:
          pattern: run-*
          path: tonight
          merge-multiple: true
      - name: Add tonight's runs to the history
        run: |
          if git fetch --depth 1 origin "$HISTORY_BRANCH"; then
            git worktree add --detach history FETCH_HEAD
          else
            git worktree add --detach history
            git -C history switch --orphan "$HISTORY_BRANCH"
          fi
          cp tonight/*.json history/
          cd history
          git config user.name "kernelgauge nightly"
          git config user.email "nightly@kernelgauge.invalid"
          git add .
          git diff --cached --quiet || git commit -m "Record the runs of $GITHUB_SHA"
          git push origin "HEAD:refs/heads/$HISTORY_BRANCH"
      - run: kernelgauge report history --out report
      - name: Show the report on the run's page
        if: ${{ !cancelled() && hashFiles('report/report.md') != '' }}
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report-${{ github.run_attempt }}
          path: report
          if-no-files-found: ignore
