// Checks every index value of a gather or scatter, and settles which duplicate is stored.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments args) {
  const Count n = (Count)blockIdx.x * THREADS + threadIdx.x;
  if (n >= (Count)args.across.count) return;
  const Row row = find_row(args, n);
  if (!row.in_range) {
    atomicMax(&args.faults->latest_operation, args.operation);
    if (atomicCAS(&args.faults->first_operation, 0ull, args.operation) == 0) {
      args.faults->value = row.value;
    }
  } else if (args.claims) {
    atomicMax(&args.claims[row.at[TABLE] / args.claim_stride], (u64)row.at[ORDER]);
  }
}
