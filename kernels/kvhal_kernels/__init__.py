"""Copy kernels, found through the `kvhal.kernels` entry points."""
