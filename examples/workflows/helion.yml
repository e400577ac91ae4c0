# In the style of Helion's benchmark dispatch. Kernel NAME is benchmarks/test_kernels.py::test_NAME.
name: benchmark
on:
  workflow_dispatch:
    inputs:
      kernels: {type: string, default: "softmax,gemm,rms_norm", description: A comma list}
      max-runners: {type: number, default: 2, description: The most jobs}
permissions: {contents: read}
env:
  GPUSHARD_CONFIG: h100
jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.deal.outputs.matrix }}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - id: deal
        env:
          KERNELS: ${{ inputs.kernels }}
          MAX_RUNNERS: ${{ inputs.max-runners }}
        run: gpushard matrix kernels --max-runners "$MAX_RUNNERS" -- "$KERNELS"

  benchmark:
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: [self-hosted, H100]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - env:
          KERNELS: ${{ matrix.kernels }}
        run: |
          IFS=, read -ra names <<< "$KERNELS"
          exec pytest --gpushard-regression='benchmarks/**' --gpushard-cache=fresh \
            "${names[@]/#/benchmarks/test_kernels.py::test_}"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: receipts-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: .gpushard/runs
          include-hidden-files: true

  merge:
    needs: benchmark
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with: {pattern: receipts-*, path: receipts}
      - run: gpushard merge receipts --results results.json --pytorch-results benchmark-results.json
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results-${{ github.run_attempt }}
          path: "*results.json"
      # Each job is a group of its own, so no receipt tells of one that never started.
      - if: always() && needs.benchmark.result != 'success'
        run: exit 1
