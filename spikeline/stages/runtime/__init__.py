"""Process and device state: threads, allocator, precision and CUDA graphs."""
