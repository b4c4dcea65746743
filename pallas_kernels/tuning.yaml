# Tilings measured on Hopper, by the kind of problem. The first entry whose `up_to` limits all hold applies.
# The kernels' tiling.py files then fit it to a problem's divisors, shared memory and parallelism.

decode_attention:
  # Few items are bound by latency, and short steps start sooner.
  - {up_to: {window: 256, items: 132}, keys: 64, blocks: 1}
  # A second block on each multiprocessor hides the start of the first one's next item.
  - {up_to: {window: 256, dims: 128}, keys: 128, blocks: 2}
  - {up_to: {window: 256, dims: 256}, keys: 64, blocks: 2}
  - {up_to: {dims: 256, items: 32}, keys: 128, blocks: 1}
  # Steps of 64 KB come nearest to the memory's bandwidth.
  - {up_to: {dims: 128}, keys: 256, blocks: 1}
  - {up_to: {dims: 256}, keys: 128, blocks: 1}
  - {keys: 64, blocks: 1}

prefill_attention:
  - {up_to: {window: 256, value_dim: 64}, keys: 64, warpgroups: 3}
  - {up_to: {value_dim: 64, dims: 128}, keys: 128, warpgroups: 3}
  - {up_to: {window: 256}, keys: 64, warpgroups: 2}
  - {up_to: {dims: 256}, keys: 128, warpgroups: 2}
  - {keys: 64, warpgroups: 2}

# Heads over 256, in decode and prefill alike. Two stages must fit beside the queries.
wide_attention:
  - {up_to: {dims: 576}, keys: 64, warpgroups: 2}
  - {keys: 32, warpgroups: 2}

# Counts are the most that help. `ahead` is the blocks of inputs in flight: more of them only delay the first.
expert_matmul:
  - {up_to: {width: 32}, warpgroups: 3, depth: 5, ahead: 15, splits: 2}
  - {warpgroups: 3, depth: 4, ahead: 32, splits: 2}

dense_matmul:
  # One block on each multiprocessor, which fills its stages while the kernel before it runs.
  - {up_to: {outputs: 8448}, blocks: 1, depth: 4, ahead: 16, splits: 4}
  - {up_to: {outputs: 16896}, blocks: 2, depth: 4, ahead: 12, splits: 4}
  - {up_to: {outputs: 32768}, blocks: 3, depth: 2, ahead: 6, splits: 4}
  - {blocks: 2, depth: 4, ahead: 12, splits: 4}

# The most `elements` of state in a block's registers and the most blocks in a `cluster`, by the value heads of all rows
# and the sums over each column.
conv_linear_attention:
  # Few heads are bound by latency, so they spread over more multiprocessors.
  - {up_to: {heads: 132, sums: 1}, elements: 8192, column_warps: 1, cluster: 8}
  - {up_to: {heads: 132}, elements: 8192, column_warps: 4, cluster: 8}
  - {up_to: {sums: 1}, elements: 16384, column_warps: 1, cluster: 8}
  - {elements: 8192, column_warps: 1, cluster: 2}

# Packed weights, other than MXFP4 experts. Wider tiles leave registers for fewer warpgroups.
packed_matmul:
  - {up_to: {width: 32, bits: 4}, warpgroups: 5, depth: 4, ahead: 12, splits: 8}
  - {up_to: {width: 32, tiles: 1}, warpgroups: 1, blocks: 3, depth: 4, ahead: 24, splits: 8}
  - {up_to: {width: 16}, warpgroups: 1, blocks: 3, waves: 8, depth: 4, ahead: 24, splits: 8}
  - {up_to: {width: 32}, warpgroups: 2, depth: 4, ahead: 24, splits: 8}
  - {up_to: {width: 64}, warpgroups: 4, depth: 4, ahead: 24, splits: 4}
  - {up_to: {width: 160}, warpgroups: 3, depth: 4, ahead: 32, splits: 2}
  - {warpgroups: 2, depth: 2, ahead: 32, splits: 2}
