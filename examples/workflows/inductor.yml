# In the style of PyTorch's inductor jobs. Copy _gpu-test.yml too.
name: inductor
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
    tags: ["ciflow/inductor/*"]
  schedule:
    - cron: "29 8 * * *" # Checks for leaks, and reruns the disabled tests.
concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
permissions: {contents: write, issues: read, pull-requests: read}
jobs:
  cuda:
    uses: ./.github/workflows/_gpu-test.yml
    with:
      platform: linux-cuda
      test-matrix: |
        { include: [
          { config: "inductor", shard: 1, num_shards: 2, runner: "linux.g5.4xlarge.nvidia.gpu" },
          { config: "inductor", shard: 2, num_shards: 2, runner: "linux.g5.4xlarge.nvidia.gpu" },
        ]}
  rocm:
    uses: ./.github/workflows/_gpu-test.yml
    with:
      platform: linux-rocm
      test-matrix: |
        { include: [
          { config: "inductor", shard: 1, num_shards: 1, runner: "linux.rocm.gpu" },
        ]}
