"""From the Tile level to loops over lanes, in this order:

prepare      no jumps, barriers or asynchrony; index arithmetic inlined
tiles        tile operations become parallel loops, and `Multiply`
threads      per-thread code becomes parallel loops too, in a block of one thread
fusion       neighbouring loops join, and tiles that only carried values between them go
guards       accesses to tensors get their bounds
prefetching  a block's busiest loop fetches the rows that come next
vectorize    parallel loops become `Lanes`, and indices become offsets
"""
