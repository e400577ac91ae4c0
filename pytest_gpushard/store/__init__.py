"""Keep timings and runs in a git remote, a folder or a bucket, which all CI jobs can reach.

The store moves files, and knows nothing of their formats. Each file is written once, and an index
names those that count.
"""
