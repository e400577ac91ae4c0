name: ci
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
permissions: {contents: read}
concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.10
            3.15
      - uses: mamba-org/setup-micromamba@v3
        with: {environment-name: tools, create-args: actionlint}
      - run: exec .ci/run
        shell: bash -el {0} # A login shell activates that environment.
