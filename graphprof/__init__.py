"""Where the time, compute and memory of a pipeline of composed models go."""
