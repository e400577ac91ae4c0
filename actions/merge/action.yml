name: gpushard merge
description: Check that the shards ran every test once, report on the run, and add it to the store.
inputs:
  result:
    description: The result of the shards' job, from `needs`. Anything but `success` fails the step.
    required: true
  args:
    description: More arguments for `gpushard merge`. Quotes group words, and nothing is expanded.
    default: ""
  name:
    description: The start of the artifacts' names. A merge reads the shards that share its name.
    default: gpushard
  working-directory:
    description: The project's folder, from the top of the workspace. Give both actions the same.
    default: .
  install:
    description: Whether to install pytest-gpushard where it is missing, as `true` or `false`.
    default: "true"
runs:
  using: composite
  steps:
    - name: Install pytest-gpushard
      if: inputs.install != 'false'
      shell: bash
      run: exec "$(command -v python3 || uv python find)" "$GITHUB_ACTION_PATH/../install.py" merge
    - name: Download the receipts of every shard and attempt
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.name }}.receipts.*
        path: ${{ inputs.working-directory }}/.gpushard/runs
    - name: Merge
      id: merge
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        EXTRA_ARGUMENTS: ${{ inputs.args }}
        GITHUB_TOKEN: ${{ github.token }} # For --comment.
      run: >-
        exec python3 "$GITHUB_ACTION_PATH/../launch.py"
        gpushard merge --dir="$PWD/.gpushard" --junit=report.xml --html=report.html
    - name: Upload the reports
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.name }}.report.${{ github.run_attempt }}
        path: |
          ${{ inputs.working-directory }}/report.xml
          ${{ inputs.working-directory }}/report.html
          ${{ steps.merge.outputs.timings }}
    # A job can also fail in a step that writes no receipt.
    - name: Check that every shard's job succeeded
      if: always() && inputs.result != 'success'
      shell: bash
      run: |
        echo "::error::A shard's job did not succeed, or the input 'result' is missing. See the shards' logs."
        exit 1
