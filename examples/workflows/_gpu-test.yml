# One platform's tests, called by inductor.yml. The repository's variables DISABLED_JOBS,
# UNSTABLE_JOBS and RUNNER_EXPERIMENTS may each name a path or a URL.
on:
  workflow_call:
    inputs:
      platform: {type: string, required: true}
      test-matrix: {type: string, required: true}
env:
  GPUSHARD_STORE: git:gpushard-${{ inputs.platform }} # The platforms share the name of a config.
jobs:
  # Whatever can change during a run is read here, once. A re-run of failed jobs reuses it.
  plan:
    runs-on: ubuntu-latest
    permissions: {contents: read, issues: read, pull-requests: read}
    env:
      GITHUB_TOKEN: ${{ github.token }}
    outputs:
      matrix: ${{ steps.filter.outputs.test-matrix }}
      is-empty: ${{ steps.filter.outputs.is-test-matrix-empty }}
      keep-going: ${{ steps.filter.outputs.keep-going }}
      reenabled-issues: ${{ steps.filter.outputs.reenabled-issues }}
      prefix: ${{ steps.prefix.outputs.label-type }}
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0, filter: "blob:none"} # A commit's subject can re-enable a test.
      - run: pip install -r requirements-ci.txt
      - id: filter
        env:
          MATRIX: ${{ inputs.test-matrix }}
          PLATFORM: ${{ inputs.platform }}
          DISABLED_JOBS: ${{ vars.DISABLED_JOBS }}
          UNSTABLE_JOBS: ${{ vars.UNSTABLE_JOBS }}
        run: >-
          gpushard matrix filter "$MATRIX" --job-name "$PLATFORM / test"
          --disabled-jobs "$DISABLED_JOBS" --unstable-jobs "$UNSTABLE_JOBS"
      - id: prefix
        if: vars.RUNNER_EXPERIMENTS
        env:
          EXPERIMENTS: ${{ vars.RUNNER_EXPERIMENTS }}
        run: gpushard matrix runner-prefix "$EXPERIMENTS"
      - run: gpushard disabled sync --repo "$GITHUB_REPOSITORY" --output disabled-tests.json --force
      - uses: actions/upload-artifact@v7
        with:
          name: inputs-${{ inputs.platform }}
          overwrite: true
          path: disabled-tests.json

  test:
    needs: plan
    if: needs.plan.outputs.is-empty == 'False'
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ needs.plan.outputs.prefix }}${{ matrix.runner }}
    timeout-minutes: 60
    permissions: {contents: read}
    continue-on-error: ${{ matrix.unstable == 'unstable' }}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with:
          name: inputs-${{ inputs.platform }}
      - uses: OWNER/pytest-gpushard/actions/test@main
        env:
          GPUSHARD_AUTOTUNE: ${{ github.event_name == 'schedule' && 'full' || 'reuse' }}
          TEST_CONFIG: ${{ matrix.config }}
          SHARD_NUMBER: ${{ matrix.shard }}
          NUM_TEST_SHARDS: ${{ matrix.num_shards }}
          PYTORCH_TEST_CUDA_MEM_LEAK_CHECK: ${{ matrix.mem_leak_check && '1' || '0' }}
          PYTORCH_TEST_RERUN_DISABLED_TESTS: ${{ matrix.rerun_disabled_tests && '1' || '0' }}
          REENABLED_ISSUES: ${{ needs.plan.outputs.reenabled-issues }}
          PYTEST_ADDOPTS: ${{ needs.plan.outputs.keep-going == 'False' && '-x' || '' }}
        with:
          name: ${{ inputs.platform }}
          shard: auto
          args: --reruns 2 --gpushard-disabled=disabled-tests.json

  merge:
    needs: [plan, test]
    # A plan that failed has no outputs, so this job then runs, and fails.
    if: always() && needs.plan.outputs.is-empty != 'True'
    runs-on: ubuntu-latest
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v7
      - env:
          MATRIX: ${{ needs.plan.outputs.matrix }}
        run: printenv MATRIX > matrix.json
      - uses: OWNER/pytest-gpushard/actions/merge@main
        with:
          name: ${{ inputs.platform }}
          result: ${{ needs.test.result }}
          args: --matrix matrix.json
