on: {pull_request: {}, merge_group: {}, push: {branches: [main]}}
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
permissions: {contents: read}
env: {GPUSHARD_AUTOTUNE: reuse}
jobs:
  test:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    strategy: {fail-fast: false, matrix: {shard: [1, 2]}}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: OWNER/pytest-gpushard/actions/test@main
        with: {args: -n 2 --reruns 2}
  merge:
    needs: test
    if: always()
    runs-on: ubuntu-latest
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/pytest-gpushard/actions/merge@main
        with: {result: "${{ needs.test.result }}"}
