"""Is a bundle right on this machine, and which of its kernels are fastest?

A load and `praxis verify` check each operation's kernels (`kernels`), then the whole policy on a
stored episode (`self_test`). `record` remembers what has passed. `praxis tune` times the variants.
"""
