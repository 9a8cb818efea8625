"""`conv2d`: an implicit GEMM, or a stencil for narrow groups."""
