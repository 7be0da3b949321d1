"""The reference interpreter, which defines the language and reports a kernel's mistakes as it runs.

It is the target "interp". `tilecore_interp.direct.run_kernel` runs any Tile or Scheduled kernel on arrays.

Blocks run one after another (`launch`). Within a block, every thread, or every iteration of a parallel loop,
is a lane of NumPy arrays (`lanes`), and the lanes step together through a flat list of steps (`program`,
`control`). `memory` holds the arrays and knows which elements were never written; `races` knows who touched each.
"""
