# A cheap CPU job compiles each shard's Triton kernels, and the GPU job finds them ready.
# It needs `store = "git"` under [tool.gpushard], or a committed kernel list.
on: {pull_request: {}, merge_group: {}, push: {branches: [main]}}
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
permissions: {contents: read}
env:
  GPUSHARD_AUTOTUNE: reuse
  TRITON_CACHE_DIR: ${{ github.workspace }}/triton-cache
jobs:
  compile:
    runs-on: ubuntu-latest
    continue-on-error: true # It is only a speed-up.
    strategy: {matrix: {shard: [1, 2]}}
    steps:
      - uses: actions/checkout@v7
      # Use the same Python and Triton as the GPU job. The file must name pytest-gpushard too.
      - run: pip install -r requirements-ci.txt
      - run: gpushard kernels compile --shard ${{ matrix.shard }}/2
      - uses: actions/upload-artifact@v7
        with:
          name: triton-cache.${{ matrix.shard }}
          path: triton-cache
          overwrite: true
          retention-days: 1
  test:
    needs: compile
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    strategy: {fail-fast: false, matrix: {shard: [1, 2]}}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with:
          # Unlike a name, a pattern may match nothing.
          pattern: triton-cache.${{ matrix.shard }}
          merge-multiple: true
          path: triton-cache
      - uses: OWNER/pytest-gpushard/actions/test@main
        with: {args: -n 4 --gpushard-compile-ahead}
  merge:
    needs: test
    if: always()
    runs-on: ubuntu-latest
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/pytest-gpushard/actions/merge@main
        with: {result: "${{ needs.test.result }}"}
