"""The Triton kernels. Importing `launch` imports Triton."""
