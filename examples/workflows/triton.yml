# In the style of Triton's integration tests. The variants are in triton.toml.
# The timings and the disabled list are committed, so the commit fixes them for the whole run.
name: integration
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
  schedule:
    - cron: "0 3 * * *" # Adds the configs that are tied to it.
concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
permissions: {contents: read}
jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.filter.outputs.test-matrix }}
      is-empty: ${{ steps.filter.outputs.is-test-matrix-empty }}
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0, filter: "blob:none"}
      - run: pip install -r requirements-ci.txt
      - run: gpushard matrix shards --target-minutes 20 --max-runners 8 > matrix.json
      - id: filter
        run: gpushard matrix filter matrix.json

  test:
    needs: plan
    if: needs.plan.outputs.is-empty == 'False'
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    continue-on-error: ${{ matrix.unstable == 'unstable' }}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - env:
          GPUSHARD_CONFIG: ${{ matrix.config }}
          GPUSHARD_SHARD: ${{ matrix.shard }}/${{ matrix.num_shards }}
          GPUSHARD_EXPECT_PLAN: ${{ matrix.plan }}
        run: exec pytest --reruns 2 --gpushard-keep-cache=caches
      - if: always()
        run: gpushard clocks reset
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: receipts-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: .gpushard/runs
          include-hidden-files: true
      - uses: actions/upload-artifact@v7
        if: matrix.config == 'h100'
        with:
          name: caches-${{ matrix.shard }}
          path: caches/*/triton
          overwrite: true

  merge:
    needs: [plan, test]
    if: always() && needs.plan.outputs.is-empty != 'True'
    runs-on: ubuntu-latest
    permissions: {actions: read, contents: read, pull-requests: write}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with: {pattern: receipts-*, path: receipts}
      - env:
          MATRIX: ${{ needs.plan.outputs.matrix }}
          GITHUB_TOKEN: ${{ github.token }}
        run: gpushard merge receipts --matrix "$MATRIX" --junit report.xml --update-timings --comment
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ github.run_attempt }}
          path: |
            report.xml
            gpushard-timings.json
            gpushard-memory.json.gz
      # A job can also fail in a step that writes no receipt.
      - if: always() && needs.test.result != 'success'
        run: exit 1

  kernels:
    needs: [plan, test]
    if: contains(needs.plan.outputs.matrix, '"h100"')
    runs-on: ubuntu-latest
    permissions: {actions: read, contents: read, pull-requests: write}
    env:
      GITHUB_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with: {pattern: caches-*, path: caches}
      - run: gpushard kernels pack caches --output kernels.tar.gz
      - uses: actions/upload-artifact@v7
        with: {name: kernels-h100, path: kernels.tar.gz, overwrite: true}
      - id: reference
        if: github.event_name == 'pull_request'
        continue-on-error: true # There is none until the default branch has run.
        run: gpushard kernels fetch --name kernels-h100 --output reference.tar.gz
      # Changed kernels (exit 1) get a comment. Only a comparison that broke fails the job.
      - if: steps.reference.outcome == 'success'
        run: gpushard kernels diff reference.tar.gz kernels.tar.gz --comment || test $? -eq 1
