"""The chips of one context, held by several MPI processes."""
