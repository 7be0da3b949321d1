// The language's warps of 32 threads, on subgroups of any width or on none. All of a block's threads call these.

// A thread and its source lie in one aligned run of `reach` threads. If a subgroup holds that, memory is not needed.
fn shuffle_in_subgroup(word: u32, thread: u32, source: u32, reach: u32, lanes: u32) -> u32 {
  if reach <= lanes { return subgroupShuffle(word, source & (lanes - 1)); }
  return shuffle_in_memory(word, thread, source);
}

fn shuffle_in_memory(word: u32, thread: u32, source: u32) -> u32 {
  exchange[thread] = word;
  workgroupBarrier();
  let found = exchange[source];
  workgroupBarrier();
  return found;
}

fn lanes_holding(wanted: u32, word: u32, thread: u32) -> u32 {
  exchange[thread] = word;
  workgroupBarrier();
  let first = thread & ~31u;
  var lanes = 0u;
  for (var lane = 0u; lane < 32; lane++) {
    lanes |= u32((exchange[first + lane] == wanted) & (first + lane < THREADS)) << lane;
  }
  workgroupBarrier();
  return lanes;
}

fn any_thread(holds: bool, thread: u32) -> bool {
  if thread == 0 { exchange[0] = 0; }
  workgroupBarrier();
  if holds { exchange[0] = 1; }
  return workgroupUniformLoad(&exchange[0]) != 0;
}
