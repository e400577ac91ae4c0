# In the style of Wave's short benchmark. The tests take gpu_problem, and a back end as a parameter.
name: short-benchmark
on:
  workflow_dispatch:
    inputs:
      machine: {type: choice, options: [mi325, mi355], default: mi325}
      backend: {type: choice, options: [all, wave, iree, torch, hipblaslt], default: all}
      kernel: {type: choice, options: [all, conv, gemm, attention], default: all}
      problems_url: {type: string, description: "Without it: the committed problems.json"}
permissions: {contents: read}
jobs:
  # The list is fetched once, so that all shards and re-runs see the same problems.
  problems:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - if: inputs.problems_url
        env:
          URL: ${{ inputs.problems_url }}
        run: curl --fail --location --proto '=http,https' --output problems.json --url "$URL"
      - uses: actions/upload-artifact@v7
        with: {name: problems, path: problems.json, overwrite: true}

  benchmark:
    needs: problems
    strategy: {fail-fast: false, matrix: {shard: [1, 2]}}
    runs-on: ${{ inputs.machine }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with: {name: problems}
      - env:
          GPUSHARD_CONFIG: ${{ inputs.machine }}
          # Every test's id holds "benchmarks", so that word stands for all.
          KERNEL: ${{ inputs.kernel == 'all' && 'benchmarks' || inputs.kernel }}
          BACKEND: ${{ inputs.backend == 'all' && 'benchmarks' || inputs.backend }}
        run: >-
          exec pytest benchmarks -k "$KERNEL and $BACKEND" --shard ${{ matrix.shard }}/2
          --gpushard-problems=problems.json --gpushard-regression='benchmarks/**'
          --gpushard-cache=off
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: receipts-${{ matrix.shard }}-${{ github.run_attempt }}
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
      - run: gpushard merge receipts --results results.json
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results-${{ github.run_attempt }}
          path: results.json
      # A job can also fail in a step that writes no receipt.
      - if: always() && needs.benchmark.result != 'success'
        run: exit 1
