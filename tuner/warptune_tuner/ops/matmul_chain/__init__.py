"""`matmul_chain`: a few narrow layers in one kernel."""
