"""Many models under bursty demand, simulated: elastic caches against fixed shares, and against knowing the future."""
