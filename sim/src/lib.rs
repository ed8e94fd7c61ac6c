//! A simulated CUDA driver that checks the order of memory use and runs no kernel.
