name: gpushard test
description: Run one shard of a pytest suite, resume it in a re-run, and upload its receipts.
inputs:
  args:
    description: >-
      More arguments for pytest. Quotes group words, and nothing is expanded.
      With `--gpushard-resume=false`, a re-run runs every test.
    default: ""
  shard:
    description: This job's shard, as I/N. Give it if the matrix has more keys than `shard`.
    # Not job-index: with a second key, that would spread one suite over unlike jobs, unnoticed.
    default: ${{ matrix.shard || 1 }}/${{ strategy.job-total }}
  name:
    description: The start of the artifacts' names. A merge reads the shards that share its name.
    default: gpushard
runs:
  using: composite
  steps:
    - name: Install pytest-gpushard
      shell: bash
      run: pip install "$GITHUB_ACTION_PATH/../.."
    # Those of the other shards too, so that this job can tell the merge if their files have changed.
    - name: Download the receipts of the earlier attempts
      if: github.run_attempt > 1
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.name }}.receipts.${{ github.job }}.*
        path: .gpushard/runs/earlier
    - name: Run the shard
      shell: bash
      env:
        SHARD: ${{ inputs.shard }}
        EXTRA_ARGUMENTS: ${{ inputs.args }}
      run: >-
        exec python3 "$GITHUB_ACTION_PATH/../launch.py"
        pytest --shard="$SHARD" --gpushard-resume --gpushard-dir="$PWD/.gpushard"
    - name: Upload this attempt's receipts
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.name }}.receipts.${{ github.job }}.${{ strategy.job-index }}.${{ github.run_attempt }}
        path: .gpushard/runs/*.jsonl
        include-hidden-files: true
