# Goes beside tests.yml. It looks for leaks and hidden bugs, reruns the disabled tests, and proposes
# changes to their list. Under [tool.gpushard], set store = "git" and
# disabled = ["disabled-tests.json"]. The mode sanitize needs compute-sanitizer on PATH.
on:
  schedule:
    - cron: "29 3 * * *"
  workflow_dispatch:
permissions: {contents: read}
env:
  GPUSHARD_AUTOTUNE: full # By day, tests.yml runs only the configs that have won.
  GPUSHARD_TIME_BUDGET: 1800 # The next night goes on where stress and sanitize have stopped.
jobs:
  test:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        mode: [mem-leak-check, rerun-disabled-tests, stress, sanitize]
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
      - run: pip install -r requirements-ci.txt
      - uses: OWNER/pytest-gpushard/actions/test@main
        with:
          shard: ${{ matrix.shard }}/2
          args: --gpushard-mode=${{ matrix.mode }}
  merge:
    needs: test
    if: always()
    runs-on: ubuntu-latest
    permissions: {contents: write, pull-requests: write}
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/pytest-gpushard/actions/merge@main
        with:
          result: ${{ needs.test.result }}
      - name: Propose changes to the list of disabled tests
        if: success() || failure() # A finding must not hold up triage.
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gpushard disabled triage --apply --lookback-hours 24 --default-branch "$GITHUB_REF_NAME"
          if git diff --quiet disabled-tests.json; then exit 0; fi
          git -c user.name=gpushard -c user.email=gpushard@example.invalid \
            commit --message "Update the list of disabled tests" disabled-tests.json
          git push --force origin HEAD:refs/heads/gpushard-triage
          open=$(gh pr list --head gpushard-triage --json number --jq length)
          if [ "$open" = 0 ]; then
            gh pr create --head gpushard-triage --title "Update the list of disabled tests" \
              --body "The log of the nightly workflow gives the reason for each change."
          fi
