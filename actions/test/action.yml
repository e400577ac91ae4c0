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
  command:
    description: What starts pytest, such as `uv run pytest`. Quotes group words.
    default: pytest
  working-directory:
    description: The project's folder, from the top of the workspace. Give both actions the same.
    default: .
  install:
    description: Whether to install pytest-gpushard where it is missing, as `true` or `false`.
    default: "true"
  cache:
    description: Whether to keep compiled kernels in GitHub's cache, as `true` or `false`.
    default: "true"
runs:
  using: composite
  steps:
    # GitHub accepts an artifact's name once, and a job may use this action several times.
    - name: Name this use of the action
      id: use
      shell: bash
      run: echo "id=$$-$RANDOM" >> "$GITHUB_OUTPUT"
    # A runner may keep its workspace, and the merge would not get the receipts that are left there.
    - name: Forget what earlier jobs have uploaded
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: |
        mark="$RUNNER_TEMP/gpushard$PWD/.used"
        [ -d "$mark" ] || rm -rf .gpushard/runs/earlier
        mkdir -p "$mark"
    - name: Install pytest-gpushard
      if: inputs.install != 'false'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTEST_COMMAND: ${{ inputs.command }}
      run: exec "$(command -v python3 || uv python find)" "$GITHUB_ACTION_PATH/../install.py" test
    # Those of the other shards too, so that this job can tell the merge if their files have changed.
    - name: Download the receipts of the earlier attempts
      if: github.run_attempt > 1
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.name }}.receipts.${{ github.job }}.*
        merge-multiple: true
        path: ${{ inputs.working-directory }}/.gpushard/runs/earlier
    - name: Choose the keys of the kept kernels
      id: keys
      if: inputs.cache != 'false'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        NAME: ${{ inputs.name }}
        PROJECT: ${{ inputs.working-directory }}
        SHARD: ${{ inputs.shard }}
        JOB_INDEX: ${{ strategy.job-index }}
        EXTRA_ARGUMENTS: ${{ inputs.args }}
      run: exec "$(command -v python3 || uv python find)" -B "$GITHUB_ACTION_PATH/../caches.py"
    # The path is relative because it is part of an entry's identity, and runners' folders differ.
    - name: Restore the kept kernels
      if: inputs.cache != 'false'
      continue-on-error: true
      uses: actions/cache/restore@v6
      with:
        path: ${{ inputs.working-directory }}/.gpushard/kernels-kept
        key: ${{ steps.keys.outputs.job }}${{ github.run_id }}.${{ github.run_attempt }}.${{ steps.use.outputs.id }}
        restore-keys: |
          ${{ steps.keys.outputs.job }}
          ${{ steps.keys.outputs.shard }}
          ${{ steps.keys.outputs.config }}
    - name: Run the shard
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        SHARD: ${{ inputs.shard }}
        PYTEST_COMMAND: ${{ inputs.command }}
        EXTRA_ARGUMENTS: ${{ inputs.args }}
        KEPT_KERNELS: ${{ inputs.cache != 'false' && '.gpushard/kernels-kept' || '' }}
      run: >-
        exec "$(command -v python3 || uv python find)" "$GITHUB_ACTION_PATH/../launch.py"
        pytest --shard="$SHARD" --gpushard-resume --gpushard-dir="$PWD/.gpushard"
    - name: Upload the new receipts
      id: upload
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.name }}.receipts.${{ github.job }}.${{ strategy.job-index }}.${{ github.run_attempt }}.${{ steps.use.outputs.id }}
        path: |
          ${{ inputs.working-directory }}/.gpushard/runs
          !${{ inputs.working-directory }}/.gpushard/runs/earlier
        include-hidden-files: true
    - name: Keep them out of later uploads
      if: always() && steps.upload.outputs.artifact-id
      shell: bash
      working-directory: ${{ inputs.working-directory }}/.gpushard/runs
      run: mkdir -p earlier && find . -maxdepth 1 -type f -exec mv {} earlier ';'
    - name: Look for kernels to keep
      id: kernels
      if: always() && steps.keys.outputs.save
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: |
        if grep -qs / .gpushard/kernels-kept/*/ledger.json; then
          echo "found=true" >> "$GITHUB_OUTPUT"
        fi
    - name: Save the kept kernels
      if: always() && steps.kernels.outputs.found
      continue-on-error: true
      uses: actions/cache/save@v6
      with:
        path: ${{ inputs.working-directory }}/.gpushard/kernels-kept
        key: ${{ steps.keys.outputs.job }}${{ github.run_id }}.${{ github.run_attempt }}.${{ steps.use.outputs.id }}
