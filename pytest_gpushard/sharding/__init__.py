"""Split a suite over CI jobs by recorded duration, and keep this shard's tests.

``inventory`` lists the tests and their times, ``trees`` says where each file can be cut,
``packing`` shares the trees among the shards, and ``plan`` says which shard runs a test. These four
do no I/O and compute in whole numbers, so that all shards reach the same plan on any machine.
"""
