// Rows of a matrix in FORMAT, as an embedding is read. The work-groups are the rows, which `indices` counts and lists.
KERNEL look_up(GLOBAL const int* indices, Bytes matrix, int num_blocks, GLOBAL float* results) {
  if (GROUP_X >= *indices) return;
  const Format format = FORMAT;
  const int index = indices[1 + GROUP_X];
  const Bytes panel = panel_of(format, matrix, num_blocks, index / 32);
  FOR_EACH(i, num_blocks * 32) {
    results[(size_t)GROUP_X * num_blocks * 32 + i] = weight_of(format, panel, i / 32, i % 32, index % 32);
  }
}
